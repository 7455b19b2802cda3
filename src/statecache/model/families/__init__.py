"""The families of checkpoint. To add one, add a module here that is a `Family`."""

import importlib
import pkgutil
import re
from functools import cache
from typing import Protocol

from statecache.errors import UnsupportedModelError
from statecache.model.config import Config, HfConfig, require
from statecache.model.families import state_spaces


class Family(Protocol):
    MODEL_TYPES: tuple[str, ...]  # as in config.json, which does not always have `architectures`
    # How our names of tensors become the checkpoint's: patterns, replaced in this order. Tensors
    # that come to one name lie in it one above the other.
    RENAMES: dict[str, str]

    def parse(self, hf_config: HfConfig) -> Config: ...


@cache
def families() -> dict[str, Family]:
    """By `model_type`."""
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    modules = map(importlib.import_module, names)
    return {name: module for module in modules for name in getattr(module, "MODEL_TYPES", ())}


def parse_config(hf_config: HfConfig) -> Config:
    if "model_type" not in hf_config:
        if "d_model" not in hf_config:
            raise ValueError("it has neither model_type nor d_model")
        hf_config = state_spaces.to_transformers(hf_config)
    if (family := families().get(hf_config["model_type"])) is None:
        raise UnsupportedModelError(f"the architecture {hf_config['model_type']} is not supported")
    require(hf_config, hidden_act="silu", quantization_config=None)
    return family.parse(hf_config)


def stored_names(config: Config) -> dict[str, list[str]]:
    """Each tensor of the checkpoint, and the names of ours that it holds."""
    held: dict[str, list[str]] = {}
    for name in config.tensor_shapes():
        stored = name
        for ours, theirs in families()[config.family].RENAMES.items():
            stored = re.sub(ours, theirs, stored)
        held.setdefault(stored, []).append(name)
    return held
