"""Mamba (Gu and Dao, 2023), and Falcon-Mamba, which adds three norms to it."""

import math

from statecache.model.config import Config, HfConfig, require
from statecache.model.layers import BlockSpec, Mamba1Layer

MODEL_TYPES = ("mamba", "falcon_mamba")
RENAMES: dict[str, str] = {}


def parse(hf_config: HfConfig) -> Config:
    require(hf_config, use_bias=False, rms_norm=True)
    get = hf_config.get
    # Published files have stale keys: d_model and d_inner, and in Falcon-Mamba's, expand.
    d_model, rank = get("hidden_size", 768), get("time_step_rank", "auto")
    is_falcon = hf_config["model_type"] == "falcon_mamba"
    layer = Mamba1Layer(
        d_inner=get("intermediate_size") or int(get("expand", 2) * d_model),
        d_state=get("state_size", 16),
        dt_rank=math.ceil(d_model / 16) if rank == "auto" else rank,
        d_conv=get("conv_kernel", 4),
        conv_bias=get("use_conv_bias", True),
        inner_norm_eps=float(get("mixer_rms_eps", 1e-6)) if is_falcon else None,
    )
    return Config(
        hf_config=hf_config,
        d_model=d_model,
        vocab_size=get("vocab_size", 50280),
        blocks=(BlockSpec(layer),) * get("num_hidden_layers", 32),
        norm_eps=float(get("layer_norm_epsilon", 1e-5)),
        tied=get("tie_word_embeddings", True),
    )
