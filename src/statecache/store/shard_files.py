"""Packed states in immutable safetensors files, each state a few arrays named `<key>/<part>`."""

import json
import mmap
import secrets
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from statecache.files import atomic_write, make_folder

Arrays = Mapping[str, NDArray[Any]]

_DTYPES = {"F32": np.float32, "F16": np.float16, "I8": np.int8, "U8": np.uint8}
_DTYPE_NAMES = {np.dtype(it).name: name for name, it in _DTYPES.items()} | {"bfloat16": "BF16"}


class Entry(NamedTuple):
    """What the catalog knows of a state in a shard."""

    key: str
    bytes: int
    checksum: str
    layout: str  # JSON: each part's dtype, shape and offset. A shard's header is slow to parse


class WrittenShard(NamedTuple):
    """A shard that is safely on disk."""

    name: str
    bytes: int
    checksum: str  # of the whole file
    states: list[Entry]


class MappedState(NamedTuple):
    """A state that has been mapped but not yet checked. It outlives its file."""

    key: str
    path: Path
    checksum: str
    arrays: Arrays

    def is_intact(self) -> bool:
        return checksum(self.key, self.arrays) == self.checksum


def write_shard(
    folder: Path, states: Mapping[str, Arrays], about: Mapping[str, str]
) -> WrittenShard:
    name = f"{secrets.token_hex(8)}.safetensors"
    sums = {key: checksum(key, arrays) for key, arrays in states.items()}
    tensors = {f"{key}/{part}": arrays[part] for key, arrays in states.items() for part in arrays}
    pieces, places = safetensors_pieces(tensors, {**about, "checksums": json.dumps(sums)})
    size, whole = 0, xxhash.xxh3_128()
    make_folder(folder)
    with atomic_write(folder / name) as file:
        for piece in pieces:
            size += file.write(piece)
            whole.update(piece)
    entries = [
        Entry(key, size_of(it), sums[key], json.dumps({p: places[f"{key}/{p}"] for p in it}))
        for key, it in states.items()
    ]
    return WrittenShard(name, size, whole.hexdigest(), entries)


def safetensors_pieces(
    tensors: Arrays, metadata: Mapping[str, str] = {}
) -> tuple[Iterator[bytes | memoryview], dict[str, object]]:
    """The pieces of a safetensors file, and where each tensor lies in it.

    The library would copy them twice, holding the GIL.
    """
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # so that all are aligned
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in names:
        array, start, end = tensors[name], end, end + tensors[name].nbytes
        dtype = _DTYPE_NAMES[array.dtype.name]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    places: dict[str, object] = {
        name: (it["dtype"], it["shape"], 8 + len(text) + it["data_offsets"][0])
        for name, it in header.items()
        if name in tensors
    }
    contents = (tensors[name].ravel().view(np.uint8).data for name in names)
    return chain([len(text).to_bytes(8, "little"), text], contents), places


def map_states(path: Path, entries: Collection[Entry]) -> list[MappedState]:
    """Views, which the library's reader would copy. A state that is not there has no arrays."""
    mapped: mmap.mmap | bytes = b""
    with suppress(FileNotFoundError, ValueError), path.open("rb") as file:  # the second if empty
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return [MappedState(it.key, path, it.checksum, _views(mapped, it.layout)) for it in entries]


def _views(mapped: mmap.mmap | bytes, layout: str) -> Arrays:
    try:
        return {
            part: np.ndarray(shape, _DTYPES[dtype], mapped, offset)
            for part, (dtype, shape, offset) in json.loads(layout).items()
        }
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}


def size_of(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())


def checksum(key: str, arrays: Arrays) -> str:
    """Covers the key and the shapes too, so one state can never pass for another."""
    hasher = xxhash.xxh3_64(key.encode())
    for part, array in sorted(arrays.items()):
        hasher.update(f"{part}{array.dtype}{array.shape}".encode())
        hasher.update(array.data)
    return hasher.hexdigest()
