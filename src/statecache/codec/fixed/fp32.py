"""Exact."""

from statecache.model.state import Floats, Packed


def pack(part: str, values: Floats, threads: int) -> Packed:
    return {part: values}
