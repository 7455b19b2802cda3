"""Named arrays, made once and then mapped from the user's cache.

The file holds the arrays, each starting a cache line, then a JSON index, the index's offset and a
mark. A file that has lost its end has lost the mark.
"""

import json
import mmap
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from statecache.cache import cached_file
from statecache.engine.native.packing import NamedArrays

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
FOOTER = struct.Struct("<Q8s")
MARK = b"arrays\r\n"


def cached_arrays(name: str, make: Callable[[], NamedArrays]) -> dict[str, NDArray[Any]]:
    """What `make` yields: mapped from the cache's file `name`, or in memory if that cannot be."""
    for _ in range(2):  # a damaged file is removed, and made again
        path = cached_file(name, lambda file: _write(file, make()))
        if path is None:
            break
        with suppress(OSError, ValueError, TypeError):
            return _map(path)
        with suppress(OSError):
            path.unlink()
    return dict(make())


def _write(file: BinaryIO, arrays: NamedArrays) -> None:
    index, pending = {}, bytearray()
    for name, array in arrays:
        pending += bytes(-len(pending) % ALIGNMENT)
        index[name] = array.shape, array.dtype.str, file.tell() + len(pending)
        pending += array.data
        # Written in whole huge pages, the file is cached and then mapped in them, which is faster.
        whole_pages = len(pending) - len(pending) % HUGE_PAGE
        file.write(memoryview(pending)[:whole_pages])
        del pending[:whole_pages]
    footer = FOOTER.pack(file.tell() + len(pending), MARK)
    file.write(pending + json.dumps(index).encode() + footer)


def _map(path: Path) -> dict[str, NDArray[Any]]:
    with path.open("rb") as file:
        contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if len(contents) < FOOTER.size or contents[-len(MARK) :] != MARK:
        raise ValueError(f"{path} is truncated")
    with suppress(AttributeError, OSError):  # Linux alone takes this advice, for reads from disk
        contents.madvise(mmap.MADV_HUGEPAGE)
    index_offset, _ = FOOTER.unpack(contents[-FOOTER.size :])
    index = json.loads(contents[index_offset : -FOOTER.size])
    return {
        name: np.ndarray(shape, dtype, contents, offset)
        for name, (shape, dtype, offset) in index.items()
    }
