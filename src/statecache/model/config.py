"""A Mamba-2's shape, read from config.json in the state-spaces or the transformers format."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from statecache.errors import UnsupportedModelError


@dataclass(frozen=True)
class Mamba2Config:
    d_model: int
    layers: int
    heads: int
    head_dim: int
    d_state: int
    vocab_size: int  # rows of the embedding, which may pad the tokenizer's vocabulary
    groups: int = 1
    d_conv: int = 4
    norm_eps: float = 1e-5
    dt_min: float = 0.0
    dt_max: float = math.inf
    conv_bias: bool = True
    tied: bool = True

    def __post_init__(self) -> None:
        sizes = [self.d_model, self.layers, self.heads, self.head_dim, self.d_state]
        sizes += [self.vocab_size, self.groups, self.d_conv]
        if not all(isinstance(size, int) and size > 0 for size in sizes):
            raise ValueError("every size must be a positive whole number")
        if self.heads % self.groups:
            raise ValueError(f"{self.heads} heads do not divide into {self.groups} groups")

    @property
    def d_inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """Width of the convolution: x, B and C side by side."""
        return self.d_inner + 2 * self.groups * self.d_state

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight, under its name in the transformers format."""
        block: dict[str, tuple[int, ...]] = {
            "norm.weight": (self.d_model,),
            "mixer.in_proj.weight": (self.d_inner + self.channels + self.heads, self.d_model),
            "mixer.conv1d.weight": (self.channels, 1, self.d_conv),
            **({"mixer.conv1d.bias": (self.channels,)} if self.conv_bias else {}),
            "mixer.dt_bias": (self.heads,),
            "mixer.A_log": (self.heads,),
            "mixer.D": (self.heads,),
            "mixer.norm.weight": (self.d_inner,),
            "mixer.out_proj.weight": (self.d_model, self.d_inner),
        }
        return {
            "backbone.embeddings.weight": (self.vocab_size, self.d_model),
            **{
                f"backbone.layers.{layer}.{name}": shape
                for layer in range(self.layers)
                for name, shape in block.items()
            },
            "backbone.norm_f.weight": (self.d_model,),
            **({} if self.tied else {"lm_head.weight": (self.vocab_size, self.d_model)}),
        }


def parse_config(raw: Mapping[str, Any]) -> Mamba2Config:
    if "model_type" in raw:
        return _from_transformers(raw)
    if "d_model" in raw:
        return _from_state_spaces(raw)
    raise ValueError("it has neither model_type nor d_model")


def to_transformers(config: Mamba2Config) -> dict[str, Any]:
    limit = {"time_step_limit": [config.dt_min, config.dt_max]}
    return {
        "model_type": "mamba2",
        "architectures": ["Mamba2ForCausalLM"],
        "hidden_size": config.d_model,
        "num_hidden_layers": config.layers,
        "num_heads": config.heads,
        "head_dim": config.head_dim,
        "expand": config.d_inner // config.d_model,
        "state_size": config.d_state,
        "vocab_size": config.vocab_size,
        "n_groups": config.groups,
        "conv_kernel": config.d_conv,
        "layer_norm_epsilon": config.norm_eps,
        "use_conv_bias": config.conv_bias,
        "tie_word_embeddings": config.tied,
        # The default is left out, as strict JSON cannot spell its infinity.
        **({} if (config.dt_min, config.dt_max) == (0, math.inf) else limit),
    }


def _from_transformers(raw: Mapping[str, Any]) -> Mamba2Config:
    # norm_before_gate is not checked: transformers never reads it, and Codestral's is wrong.
    _require(raw, model_type="mamba2", hidden_act="silu", use_bias=False, rms_norm=True)
    _require(raw, quantization_config=None)
    dt_min, dt_max = map(_number, raw.get("time_step_limit", (0.0, math.inf)))
    return Mamba2Config(
        d_model=raw.get("hidden_size", 4096),
        layers=raw.get("num_hidden_layers", 64),
        heads=raw.get("num_heads", 128),
        head_dim=raw.get("head_dim", 64),
        d_state=raw.get("state_size", 128),
        vocab_size=raw.get("vocab_size", 32768),
        groups=raw.get("n_groups", 8),
        d_conv=raw.get("conv_kernel", 4),
        norm_eps=float(raw.get("layer_norm_epsilon", 1e-5)),
        dt_min=dt_min,
        dt_max=dt_max,
        conv_bias=raw.get("use_conv_bias", True),
        tied=raw.get("tie_word_embeddings", False),
    )


def _from_state_spaces(raw: Mapping[str, Any]) -> Mamba2Config:
    ssm = {"layer": "Mamba1", **raw.get("ssm_cfg", {})}
    d_inner = ssm.get("expand", 2) * raw["d_model"]
    _require(ssm, layer="Mamba2", bias=False, rmsnorm=True, norm_before_gate=False)
    _require(ssm, D_has_hdim=False, d_ssm=d_inner)
    _require(raw, d_intermediate=0, attn_layer_idx=[], rms_norm=True)
    head_dim = ssm.get("headdim", 64)
    multiple = raw.get("pad_vocab_size_multiple", 8)
    dt_min, dt_max = map(_number, ssm.get("dt_limit", (0.0, math.inf)))
    return Mamba2Config(
        d_model=raw["d_model"],
        layers=raw["n_layer"],
        heads=d_inner // head_dim,
        head_dim=head_dim,
        d_state=ssm.get("d_state", 128),
        vocab_size=math.ceil(raw["vocab_size"] / multiple) * multiple,
        groups=ssm.get("ngroups", 1),
        d_conv=ssm.get("d_conv", 4),
        dt_min=dt_min,
        dt_max=dt_max,
        conv_bias=ssm.get("conv_bias", True),
        tied=raw.get("tie_embeddings", True),
    )


def _require(raw: Mapping[str, Any], **implemented: object) -> None:
    for key, value in implemented.items():
        if raw.get(key) not in (None, value):
            raise UnsupportedModelError(f"{key} = {raw[key]!r} is not implemented")


def _number(value: Any) -> float:
    """transformers 5 writes infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"] if isinstance(value, dict) else value)
