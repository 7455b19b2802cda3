"""Named arrays, made once and then mapped from the user's cache.

The file holds the arrays, each starting a cache line, then a JSON index, the index's offset, and a
checksum of all that. Damaged weights would give wrong states, which a store would keep as sound.
"""

import json
import mmap
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from statecache.cache import cached_file
from statecache.engine.native.packing import NamedArrays

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
WORD = 8  # the bytes of the index's offset, and of the checksum


def cached_arrays(name: str, make: Callable[[], NamedArrays]) -> dict[str, NDArray[Any]]:
    """What `make` yields: mapped from the cache's file `name`, or in memory if that cannot be."""
    for _ in range(2):  # a damaged file is removed, and made again
        path = cached_file(name, lambda file: _write(file, make()))
        if path is None:
            break
        with suppress(OSError, ValueError):
            return _map(path)
        with suppress(OSError):
            path.unlink()
    return dict(make())


def _write(file: BinaryIO, arrays: NamedArrays) -> None:
    index, pending, checksum = {}, bytearray(), xxhash.xxh3_64()
    for name, array in arrays:
        pending += bytes(-len(pending) % ALIGNMENT)
        index[name] = array.shape, array.dtype.str, file.tell() + len(pending)
        pending += array.data
        # Written in whole huge pages, the file is cached and then mapped in them, which is faster.
        whole_pages = len(pending) - len(pending) % HUGE_PAGE
        file.write(memoryview(pending)[:whole_pages])
        checksum.update(memoryview(pending)[:whole_pages])
        del pending[:whole_pages]
    index_offset = file.tell() + len(pending)
    pending += json.dumps(index).encode() + index_offset.to_bytes(WORD)
    checksum.update(pending)
    file.write(pending + checksum.digest())


def _map(path: Path) -> dict[str, NDArray[Any]]:
    with path.open("rb") as file:
        contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with suppress(AttributeError, OSError):  # Linux alone takes this advice, for reads from disk
        contents.madvise(mmap.MADV_HUGEPAGE)
    if xxhash.xxh3_64(memoryview(contents)[:-WORD]).digest() != contents[-WORD:]:
        raise ValueError(f"{path} is damaged")
    index_offset = int.from_bytes(contents[-2 * WORD : -WORD])
    index = json.loads(contents[index_offset : -2 * WORD])
    return {
        name: np.ndarray(shape, dtype, contents, offset)
        for name, (shape, dtype, offset) in index.items()
    }
