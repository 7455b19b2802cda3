"""The codecs that need no calibration. Each is a module with `pack`, named in `config.CodecName`.

`pack(part, values, threads)` takes matrices, (..., rows, columns), and gives an array like them,
named `part`, in float32, float16 or int8. It may add a float32 `<part>_scale` to multiply by, of
(..., 1, columns) or (..., 1, 1). A value that is not finite must spoil a float32 array.
"""

from collections.abc import Callable
from importlib import import_module

from statecache.arrays import Floats
from statecache.model.state import Packed


def packer(codec: str) -> Callable[[str, Floats, int], Packed]:
    return import_module(f"{__name__}.{codec}").pack
