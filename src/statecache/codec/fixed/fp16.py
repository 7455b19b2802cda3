"""Half precision, with a scale for each matrix so that no value overflows."""

import numpy as np

from statecache.arrays import Floats
from statecache.model.state import Packed

PEAK = 2.0**15  # a matrix's largest value is scaled to this, as fp16 ends at 65,504


def pack(part: str, values: Floats, threads: int) -> Packed:
    peak = np.abs(values).max(axis=(-2, -1), keepdims=True, initial=1e-30)
    scale = peak / np.float32(PEAK)
    return {part: (values / scale).astype(np.float16), f"{part}_scale": scale}
