"""The families of checkpoint. To add one, add a module here that is a `Family`."""

import importlib
import pkgutil
import re
from functools import cache
from typing import Protocol

from statecache.errors import UnsupportedModelError
from statecache.model.config import Config, Described, require
from statecache.model.families import state_spaces


class Family(Protocol):
    MODEL_TYPES: tuple[str, ...]  # as in config.json, which does not always have `architectures`
    # How our names of tensors become the checkpoint's: patterns, replaced in this order. Tensors
    # that come to one name lie in it one above the other.
    RENAMES: dict[str, str]

    def parse(self, described: Described) -> Config: ...


@cache
def families() -> dict[str, Family]:
    """By `model_type`."""
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    modules = map(importlib.import_module, names)
    return {name: module for module in modules for name in getattr(module, "MODEL_TYPES", ())}


def parse_config(described: Described) -> Config:
    if "model_type" not in described:
        if "d_model" not in described:
            raise ValueError("it has neither model_type nor d_model")
        described = state_spaces.to_transformers(described)
    if (family := families().get(described["model_type"])) is None:
        raise UnsupportedModelError(f"the architecture {described['model_type']} is not supported")
    require(described, hidden_act="silu", quantization_config=None)
    return family.parse(described)


def stored_names(config: Config) -> dict[str, list[str]]:
    """Each tensor of the checkpoint, and the names of ours that it holds."""
    held: dict[str, list[str]] = {}
    for name in config.tensor_shapes():
        stored = name
        for ours, theirs in families()[config.family].RENAMES.items():
            stored = re.sub(ours, theirs, stored)
        held.setdefault(stored, []).append(name)
    return held
