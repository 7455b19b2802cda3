"""The codecs that need no calibration. Each is in `PACKERS`, and named in `settings.CodecName`.

A packer takes matrices, (..., rows, columns), and gives an array like them, named `part`, in
float32, float16 or int8. It may add a float32 `<part>_scale` to multiply by, of (..., 1, columns)
or (..., 1, 1). A value that is not finite must spoil a float32 array.
"""

import numpy as np

from statecache import kernels
from statecache.arrays import Floats
from statecache.model.state import Packed

FP16_PEAK = 2.0**15  # a matrix's largest value is scaled to this, as fp16 ends at 65,504


def _fp32(part: str, values: Floats, threads: int) -> Packed:
    return {part: values}


def _fp16(part: str, values: Floats, threads: int) -> Packed:
    """With a scale for each matrix, so that no value overflows."""
    peak = np.abs(values).max(axis=(-2, -1), keepdims=True, initial=1e-30)
    scale = peak / np.float32(FP16_PEAK)
    return {part: (values / scale).astype(np.float16), f"{part}_scale": scale}


def _int8(part: str, values: Floats, threads: int) -> Packed:
    """With a scale for each layer, head and channel."""
    if part == "conv":  # which is small
        return _fp16(part, values, threads)
    ints, scale = kernels.quantize(values, threads)
    return {part: ints, f"{part}_scale": scale}


PACKERS = {"fp32": _fp32, "fp16": _fp16, "int8": _int8}
