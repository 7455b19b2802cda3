"""A reader: a pretrained transformer, its base, and the parameters that we add to it.

    memory      how the heads that keep no keys and values make their Mamba-2 states
    adapter     LoRA for the tokens of the question and the answer, and how those read the states
    pointer     from attention to the sentence that answers (compose/pointer.py)
    confidence  from an answer's evidence to the chance that it is right

The frozen base and `memory` alone shape what is stored, so the rest can change under a store.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Generic, NamedTuple

import msgspec
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from statecache.arrays import Floats
from statecache.cache import cached_digest
from statecache.errors import ModelError
from statecache.files import bytes_digest, digest, file_digest, write_files
from statecache.model.config import Config, identity
from statecache.model.layers import Hybrid
from statecache.model.state import Array
from statecache.model.weights import Weights
from statecache.settings import SETTINGS_FILE, Values
from statecache.settings.overrides import as_toml

DESCRIPTION_FILE, TENSORS_FILE = READER_FILES = "reader.json", "reader.safetensors"
# Matrices of a block that take the same input lie one above the other, and share one adapter.
ADAPTED = {
    "qkv_proj": ("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
    "o_proj": ("mixer.o_proj",),
    "gate_up_proj": ("mlp.gate_proj", "mlp.up_proj"),
    "down_proj": ("mlp.down_proj",),
}
_REMEDY = "fetch or train the model again"


class HeadMemory(NamedTuple, Generic[Array]):
    """Of the heads that keep states (compose/head_states.py)."""

    W_B: Array  # (heads, head_dim, d_state)
    B_bias: Array  # (heads, d_state)
    w_dt: Array  # (heads, head_dim)
    dt_bias: Array  # (heads,)
    A_log: Array  # (heads,)
    unit: Array  # (heads,): the usual size of the values


class Pointer(NamedTuple, Generic[Array]):
    """compose/pointer.py names the axes."""

    from_attention: Array  # (STATISTICS, query heads, 2 + hidden)
    from_traits: Array  # (TRAITS, 2 + hidden)
    from_hidden: Array  # (hidden,)
    from_summary: Array  # (d_model + 1, SUMMARY_LOGITS)


class Description(msgspec.Struct, forbid_unknown_fields=True):
    base: str  # HUB_ID@COMMIT, or a folder
    base_sha256: dict[str, str]  # of each file of it that is needed
    kv_heads: tuple[int, ...]
    state_heads: tuple[int, ...]
    d_state: int
    confidence: dict[str, dict[str, float]] = {}  # for each form, the weights of its `Evidence`


class ReaderParameters:
    def __init__(self, folder: Path, description: Description) -> None:
        self.folder, self.description, self._path = folder, description, folder / TENSORS_FILE
        self.base, self.base_sha256 = description.base, description.base_sha256
        self.hybrid = Hybrid(description.kv_heads, description.state_heads, description.d_state)
        try:
            self._file = safe_open(self._path, "numpy")
        except (SafetensorError, OSError) as error:
            raise ModelError(f"cannot read {self._path} ({error}): {_REMEDY}") from error

    def __getitem__(self, name: str) -> Floats:
        try:
            tensor: Floats = self._file.get_tensor(name).astype(np.float32)
        except SafetensorError as error:
            raise ModelError(f"{self._path} has no tensor {name}: {_REMEDY}") from error
        if not np.isfinite(tensor).all():
            raise ModelError(f"{name} in {self._path} is not finite: {_REMEDY}")
        return tensor

    def names(self) -> list[str]:
        return self._file.keys()

    @cached_property
    def memory(self) -> HeadMemory[Floats]:
        return HeadMemory(*(self[f"memory.{name}"] for name in HeadMemory._fields))

    @cached_property
    def W_C(self) -> Floats:
        """(heads, d_state, head_dim). It reads the states, and so is part of the adapter."""
        return self["adapter.W_C"]

    @cached_property
    def pointer(self) -> Pointer[Floats]:
        return Pointer(*(self[f"pointer.{name}"] for name in Pointer._fields))

    @cached_property
    def memory_digest(self) -> str:
        memory = self.memory if self.hybrid.state_heads else ()
        return digest(identity(self.hybrid), *(bytes_digest(it.tobytes()) for it in memory))

    @cached_property
    def digest(self) -> str:
        return cached_digest([self._path], partial(file_digest, self._path))

    def require_fit(self, base: Config) -> None:
        heads = sorted((*self.hybrid.kv_heads, *self.hybrid.state_heads))
        count = base.layers * base.attention.kv_heads if base.attention else 0
        is_valid = heads == sorted({*heads} & {*range(count)}) and self.hybrid.kv_heads
        if base.recurrent or not is_valid or len(self.pointer.from_summary) != base.d_model + 1:
            raise ModelError(f"the reader in {self.folder} does not fit {self.base}: {_REMEDY}")


def read_reader(folder: Path) -> ReaderParameters | None:
    """None if the folder holds another kind of model."""
    if not (path := folder / DESCRIPTION_FILE).is_file():
        return None
    try:
        return ReaderParameters(folder, msgspec.json.decode(path.read_bytes(), type=Description))
    except msgspec.DecodeError as error:
        raise ModelError(f"{path} does not describe a reader ({error}): {_REMEDY}") from error


def write_reader(
    folder: Path, description: Description, tensors: Mapping[str, NDArray[Any]], settings: Values
) -> None:
    arrays = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    write_files(
        folder, {TENSORS_FILE: safetensors.numpy.save(arrays), SETTINGS_FILE: as_toml(settings)}
    )
    write_description(folder, description)  # last: it marks a model


def write_description(folder: Path, description: Description) -> None:
    text = msgspec.json.format(msgspec.json.encode(description)) + b"\n"
    write_files(folder, {DESCRIPTION_FILE: text})


def adapted_weights(layers: int) -> Iterator[tuple[str, list[str]]]:
    """The name of each adapter, and of the base's matrices that it adds to."""
    for layer in range(layers):
        for name, members in ADAPTED.items():
            yield f"{layer}.{name}", [f"backbone.layers.{layer}.{it}.weight" for it in members]


@dataclass(frozen=True)
class AdaptedWeights(Weights):
    """The base's with the adapter merged in, so that it costs an answer nothing."""

    reader: ReaderParameters

    def __getitem__(self, name: str) -> Floats:
        weight = super().__getitem__(name)
        for adapter, members in adapted_weights(self.config.layers):
            if name in members:
                first = sum(self._shapes[member][0] for member in members[: members.index(name)])
                up = self.reader[f"adapter.{adapter}.up"][first : first + len(weight)]
                return weight + up @ self.reader[f"adapter.{adapter}.down"]
        return weight

    @cached_property
    def digest(self) -> str:
        return digest(Weights(self.config, self.folder).digest, self.reader.digest)
