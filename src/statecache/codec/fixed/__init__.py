"""The codecs that need no calibration. Each is a module with `pack`, named in `config.CodecName`.

`pack(part, values, threads)` gives an array named `part`, and perhaps a float32 `<part>_scale` that
it is to be multiplied by. A value that is not finite must spoil a float32 array.
"""

from collections.abc import Callable
from importlib import import_module

from statecache.arrays import Floats
from statecache.model.state import Packed


def packer(codec: str) -> Callable[[str, Floats, int], Packed]:
    return import_module(f"{__name__}.{codec}").pack
