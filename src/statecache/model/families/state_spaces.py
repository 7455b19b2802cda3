"""The config.json of the original Mamba and Mamba-2 checkpoints."""

import math

from statecache.errors import UnsupportedModelError
from statecache.model.config import HfConfig, require
from statecache.model.families.mamba2 import mamba2_config


def to_transformers(original: HfConfig) -> HfConfig:
    ssm, d_model = original.get("ssm_cfg", {}), original["d_model"]
    d_inner, multiple = ssm.get("expand", 2) * d_model, original.get("pad_vocab_size_multiple", 8)
    require(ssm, bias=False, rmsnorm=True, norm_before_gate=False, D_has_hdim=False, d_ssm=d_inner)
    require(original, d_intermediate=0, attn_layer_idx=[], rms_norm=True)
    layers, tied = original["n_layer"], original.get("tie_embeddings", True)
    vocab_size = math.ceil(original["vocab_size"] / multiple) * multiple
    d_conv, conv_bias = ssm.get("d_conv", 4), ssm.get("conv_bias", True)

    if (kind := ssm.get("layer", "Mamba1")) == "Mamba1":
        return {
            "model_type": "mamba",
            "architectures": ["MambaForCausalLM"],
            "hidden_size": d_model,
            "num_hidden_layers": layers,
            "vocab_size": vocab_size,
            "expand": ssm.get("expand", 2),
            "state_size": ssm.get("d_state", 16),
            "time_step_rank": ssm.get("dt_rank", "auto"),
            "conv_kernel": d_conv,
            "use_conv_bias": conv_bias,
            "tie_word_embeddings": tied,
        }
    if kind != "Mamba2":
        raise UnsupportedModelError(f"layer = {kind!r} is not implemented")
    dt_min, dt_max = map(float, ssm.get("dt_limit", (0, math.inf)))
    head_dim = ssm.get("headdim", 64)
    return mamba2_config(
        *(d_model, layers, vocab_size, tied),
        heads=d_inner // head_dim,
        head_dim=head_dim,
        d_state=ssm.get("d_state", 128),
        groups=ssm.get("ngroups", 1),
        d_conv=d_conv,
        dt_min=dt_min,
        dt_max=dt_max,
        conv_bias=conv_bias,
    ).hf_config
