"""Exact."""

from statecache.arrays import Floats
from statecache.model.state import Packed


def pack(part: str, values: Floats, threads: int) -> Packed:
    return {part: values}
