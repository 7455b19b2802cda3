"""The families of checkpoint. Each module reads its config.json, and names its tensors."""

import re
from typing import Protocol

from statecache.errors import UnsupportedModelError
from statecache.model.config import Config, Described, require
from statecache.model.families import granite, llama, mamba1, mamba2, state_spaces


class Family(Protocol):
    # How our names of tensors become the checkpoint's: patterns, replaced in this order. Tensors
    # that come to one name lie in it one above the other.
    RENAMES: dict[str, str]

    def parse(self, described: Described) -> Config: ...


# By `model_type`. Some configurations have no `architectures`.
FAMILIES: dict[str, Family] = {
    "mamba2": mamba2,
    "mamba": mamba1,
    "falcon_mamba": mamba1,
    "granitemoehybrid": granite,
    "llama": llama,
}


def parse_config(described: Described) -> Config:
    if "model_type" not in described:
        if "d_model" not in described:
            raise ValueError("it has neither model_type nor d_model")
        described = state_spaces.to_transformers(described)
    if (family := FAMILIES.get(described["model_type"])) is None:
        raise UnsupportedModelError(f"the architecture {described['model_type']} is not supported")
    require(described, hidden_act="silu", quantization_config=None)
    return family.parse(described)


def stored_names(config: Config) -> dict[str, list[str]]:
    """Each tensor of the checkpoint, and the names of ours that it holds."""
    held: dict[str, list[str]] = {}
    for name in config.tensor_shapes():
        stored = name
        for ours, theirs in FAMILIES[config.family].RENAMES.items():
            stored = re.sub(ours, theirs, stored)
        held.setdefault(stored, []).append(name)
    return held
