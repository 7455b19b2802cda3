"""Packed states in immutable safetensors files, each state a few arrays named `<key>/<part>`."""

import json
import mmap
import secrets
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from statecache.files import atomic_write, make_folder

Arrays = Mapping[str, NDArray[Any]]

_DTYPES = {"F32": np.float32, "F16": np.float16, "I8": np.int8}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class Written(NamedTuple):
    """A shard that is safely on disk."""

    name: str
    bytes: int
    checksum: str  # of the whole file
    states: list[tuple[str, int, str]]  # the key, size and checksum of each


class Stored(NamedTuple):
    """A state that has been mapped but not yet checked. It outlives its file."""

    key: str
    path: Path
    checksum: str
    arrays: Arrays

    def is_sound(self) -> bool:
        return checksum(self.key, self.arrays) == self.checksum


def write_shard(folder: Path, states: Mapping[str, Arrays], about: Mapping[str, str]) -> Written:
    name = f"{secrets.token_hex(8)}.safetensors"
    sums = {key: checksum(key, arrays) for key, arrays in states.items()}
    tensors = {f"{key}/{part}": arrays[part] for key, arrays in states.items() for part in arrays}
    pieces = _serialised(tensors, {**about, "checksums": json.dumps(sums)})
    size, whole = 0, xxhash.xxh3_128()
    make_folder(folder)
    with atomic_write(folder / name) as file:
        for piece in pieces:
            size += file.write(piece)
            whole.update(piece)
    listed = [(key, size_of(states[key]), sums[key]) for key in states]
    return Written(name, size, whole.hexdigest(), listed)


def _serialised(tensors: Arrays, metadata: Mapping[str, str]) -> list[bytes | memoryview]:
    """The pieces of a safetensors file. The library would copy them twice, holding the GIL."""
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # so that all are aligned
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in names:
        array, start, end = tensors[name], end, end + tensors[name].nbytes
        dtype = _DTYPE_NAMES[array.dtype.type]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little"), text, *(tensors[name].data for name in names)]


def map_shard(path: Path, keys: Collection[str]) -> dict[str, Arrays]:
    """Views of the wanted states; none if the file is damaged or gone.

    The library's reader would copy them.
    """
    found: dict[str, dict[str, NDArray[Any]]] = {}
    try:
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        data_start = 8 + int.from_bytes(mapped[:8], "little")
        for name, tensor in json.loads(mapped[8:data_start]).items():
            key, _, part = name.partition("/")
            if key in keys:
                offset = data_start + tensor["data_offsets"][0]
                view = np.ndarray(tensor["shape"], _DTYPES[tensor["dtype"]], mapped, offset)
                found.setdefault(key, {})[part] = view
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return {}
    return dict(found)


def size_of(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())


def checksum(key: str, arrays: Arrays) -> str:
    """Covers the key and the shapes too, so one state can never pass for another."""
    hasher = xxhash.xxh3_64(key.encode())
    for part, array in sorted(arrays.items()):
        hasher.update(f"{part}{array.dtype}{array.shape}".encode())
        hasher.update(array.data)
    return hasher.hexdigest()
