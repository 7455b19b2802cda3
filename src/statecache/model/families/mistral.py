"""Mistral (Jiang et al., 2023): Llama's layers, perhaps with a sliding window."""

from dataclasses import replace

from statecache.model.config import Config, HfConfig
from statecache.model.families import llama

MODEL_TYPES = ("mistral",)
RENAMES = llama.RENAMES
_DEFAULTS = {  # where transformers' differ from those for Llama
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


def parse(hf_config: HfConfig) -> Config:
    """A window hides nothing from a sequence that fits in it, so it is taken for the limit."""
    as_llama = {**_DEFAULTS, **hf_config}
    if window := as_llama["sliding_window"]:
        as_llama["max_position_embeddings"] = min(window, as_llama["max_position_embeddings"])
    return replace(llama.parse(as_llama), hf_config=hf_config)
