"""A byte for each value, with a scale for each layer, head and channel."""

from statecache import kernels
from statecache.arrays import Floats
from statecache.codec.fixed import fp16
from statecache.model.state import Packed


def pack(part: str, values: Floats, threads: int) -> Packed:
    if part == "conv":  # which is small
        return fp16.pack(part, values, threads)
    ints, scale = kernels.quantize(values, threads)
    return {part: ints, f"{part}_scale": scale}
