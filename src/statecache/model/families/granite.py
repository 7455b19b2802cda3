"""The dense models of Granite 4.0-H: Mamba-2 layers, a few attention layers, and an MLP in all."""

from statecache.errors import UnsupportedModelError
from statecache.model.config import Config, Described, require
from statecache.model.families import llama
from statecache.model.families.mamba2 import step_limits
from statecache.model.layers import Mamba2Layer

RENAMES = llama.RENAMES | {
    "mixer": "mamba",
    r"mlp\.(gate|up)_proj": "shared_mlp.input_linear",
    r"mlp\.down_proj": "shared_mlp.output_linear",
}
# transformers 5 saves the published names as the last two.
_ATTENDS = {"mamba": False, "attention": True, "linear_attention": False, "full_attention": True}


def parse(described: Described) -> Config:
    get = described.get
    if experts := get("num_local_experts", 8):
        raise UnsupportedModelError(
            f"granitemoehybrid as a mixture of experts (num_local_experts = {experts}) is not "
            "supported"
        )
    d_model, layers = get("hidden_size", 4096), get("num_hidden_layers", 32)
    kinds = zip(range(layers), get("layer_types") or ["mamba"] * layers, strict=True)
    attending = tuple(layer for layer, kind in kinds if _ATTENDS[kind])
    has_positions = get("position_embedding_type") == "rope"  # without it, rope_theta is idle
    rotary = llama.rotary_positions(described) if has_positions else None
    scale = float(get("attention_multiplier", 1))
    return Config(
        described=described,
        d_model=d_model,
        layers=layers,
        vocab_size=get("vocab_size", 32000),
        recurrent=_mamba2_layer(described, d_model) if len(attending) < layers else None,
        attention=llama.attention_layer(described, rotary, scale) if attending else None,
        attention_layers=attending,
        d_mlp=get("shared_intermediate_size", 1024),
        norm_eps=float(get("rms_norm_eps", 1e-6)),
        tied=get("tie_word_embeddings", False),
        embedding_scale=float(get("embedding_multiplier", 1)),
        residual_scale=float(get("residual_multiplier", 1)),
        logit_scale=1 / get("logits_scaling", 1),
    )


def _mamba2_layer(described: Described, d_model: int) -> Mamba2Layer:
    require(described, mamba_proj_bias=False)
    get = described.get
    heads, head_dim = get("mamba_n_heads", 128), get("mamba_d_head", "auto")
    return Mamba2Layer(
        heads=heads,
        head_dim=get("mamba_expand", 2) * d_model // heads if head_dim == "auto" else head_dim,
        d_state=get("mamba_d_state", 256),
        groups=get("mamba_n_groups", 1),
        d_conv=get("mamba_d_conv", 4),
        conv_bias=get("mamba_conv_bias", True),
        **step_limits(described),
    )
