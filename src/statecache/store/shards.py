"""Packed states in immutable safetensors files, each state a few arrays named `<key>/<part>`."""

import json
import mmap
import os
import secrets
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import xxhash
from numpy.typing import NDArray

from statecache.files import atomic_write, sync_to_disk
from statecache.store.catalog import Catalog

Arrays = Mapping[str, NDArray[Any]]

PREFIX_KEY = "prefix"  # the state after the shared prefix, from which every chunk was read

_DTYPES = {"F32": np.float32, "F16": np.float16, "I8": np.int8}


class Stored(NamedTuple):
    """A state that has been mapped but not yet checked. It outlives its file."""

    key: str
    path: Path
    checksum: str
    arrays: Arrays

    def is_sound(self) -> bool:
        return checksum(self.key, self.arrays) == self.checksum


class Shards:
    def __init__(self, catalog: Catalog, folder: Path) -> None:
        self._catalog, self._folder = catalog, folder

    def holds(self, key: str) -> bool:
        return bool(self._catalog.value("SELECT 1 FROM states WHERE key = ?", key))

    def pending(self, after_key: str, limit: int) -> list[tuple[str, str]]:
        """A page of (key, text) for the states that are still to be made."""
        sql = """
            SELECT state_key, text FROM texts
            WHERE state_key > ? AND state_key NOT IN (SELECT key FROM states)
            GROUP BY state_key ORDER BY state_key LIMIT ?"""
        with self._catalog.transaction():
            return self._catalog.rows(sql, after_key, limit)

    def count_pending(self) -> tuple[int, int]:
        """How many states are still to be made, and from how many tokens."""
        sql = """
            SELECT count(*), coalesce(sum(tokens), 0) FROM (
                SELECT tokens FROM texts WHERE state_key NOT IN (SELECT key FROM states)
                GROUP BY state_key)"""
        states, tokens = self._catalog.rows(sql)[0]
        return states, tokens

    def commit(self, arrays_by_key: Mapping[str, Arrays], about: dict[str, str]) -> None:
        """Write a shard, and list it only once it is safely on disk."""
        name = f"{secrets.token_hex(8)}.safetensors"
        sums = {key: checksum(key, arrays) for key, arrays in arrays_by_key.items()}
        tensors = {
            f"{key}/{part}": array
            for key, arrays in arrays_by_key.items()
            for part, array in arrays.items()
        }
        data = safetensors.numpy.save(tensors, metadata=about | {"checksums": json.dumps(sums)})
        if not self._folder.exists():
            self._folder.mkdir()
            sync_to_disk(self._folder.parent)
        with atomic_write(self._folder / name) as file:
            file.write(data)
        with self._catalog.transaction():
            shard = (name, len(data), size_of(tensors))
            self._catalog.execute("INSERT INTO shards VALUES (?, ?, ?)", *shard)
            self._catalog.execute_many(
                "INSERT INTO states VALUES (?, ?, ?, ?)",
                ((key, name, size_of(arrays), sums[key]) for key, arrays in arrays_by_key.items()),
            )

    def map(self, keys: Collection[str]) -> dict[str, Stored]:
        """Those of `keys` that are listed.

        Call it inside the transaction that found the keys. The writer deletes a shard only after
        a commit, and cannot commit while a reader is inside, so the files are still there.
        """
        sql = (
            "SELECT key, shard, checksum FROM states WHERE key IN (SELECT value FROM json_each(?))"
        )
        listed = self._catalog.rows(sql, json.dumps(list(keys)))
        shards = {
            name: _map_shard(self._folder / name, keys) for name in {row[1] for row in listed}
        }
        return {
            key: Stored(key, self._folder / name, expected, shards[name].get(key, {}))
            for key, name, expected in listed
        }

    def tidy(self) -> None:
        """Forget states that no text needs or whose shard is gone; delete shards with none left."""
        # A folder that is there but out of reach must raise, or all its states would be forgotten.
        files = self._folder.iterdir() if os.path.lexists(self._folder) else ()
        size_by_name = {path.name: path.stat().st_size for path in files}
        with self._catalog.transaction():
            for name, size in self._catalog.rows("SELECT name, bytes FROM shards"):
                if size_by_name.get(name) != size:
                    self._catalog.execute("DELETE FROM shards WHERE name = ?", name)
            sql = "DELETE FROM states WHERE key != ? AND key NOT IN (SELECT state_key FROM texts)"
            self._catalog.execute(sql, PREFIX_KEY)
            self._catalog.execute("DELETE FROM shards WHERE name NOT IN (SELECT shard FROM states)")
            listed = self._catalog.column("SELECT name FROM shards")
        for name in size_by_name.keys() - listed:
            if ".safetensors" in name:
                (self._folder / name).unlink()


def size_of(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())


def checksum(key: str, arrays: Arrays) -> str:
    """Covers the key and the shapes too, so one state can never pass for another."""
    hasher = xxhash.xxh3_64(key.encode())
    for part, array in sorted(arrays.items()):
        hasher.update(f"{part}{array.dtype}{array.shape}".encode())
        hasher.update(array.data)
    return hasher.hexdigest()


def _map_shard(path: Path, keys: Collection[str]) -> dict[str, Arrays]:
    """Views of the wanted states; none if the file is damaged. The library's reader would copy."""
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
    except (OSError, ValueError, LookupError, TypeError):
        return {}
    return dict(found)
