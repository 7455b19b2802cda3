"""The largest of the states, value by value. It has no weights, and so knows no relevance."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from statecache.arrays import Floats
from statecache.codec.packing import unpack_part
from statecache.compose.methods import Method
from statecache.model.state import Packed


def largest(chunks: Sequence[Packed]) -> Floats:
    return reduce(np.maximum, (unpack_part(chunk, "ssm") for chunk in chunks))


METHOD = Method(pool=largest)
