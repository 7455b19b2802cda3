"""The C++ extension. Arrays are C-contiguous, and the caller allocates the outputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from statecache.arrays import Floats
from statecache.kernels.plain import Bytes, Planes, Ranks, Stored

PANEL_WIDTH: int  # outputs in one panel of a packed matrix
STRANDS: int  # among which an int8 panel is dealt out
BLOCK_INPUTS: int  # 8-bit activations that share a scale
WEIGHT_NORM: int  # the most for the weights of a block's even pairs, and for those of its odd pairs
BLOCK_TOKENS: int  # tokens in one block of the scan
PASS_TOKENS: int  # the most tokens that one call of `LanguageModel.forward` reads

def instruction_set() -> str: ...
def instruction_sets() -> list[str]:
    """Those that this processor can run, fastest first."""

def use_instruction_set(name: str) -> None:
    """Switch the whole process to one of `instruction_sets()`."""

def quantize(values: Floats, ints: Bytes, scales: Floats, threads: int) -> None: ...
def mix(
    weights: Floats, values: Sequence[Bytes], scales: Sequence[Floats], sum: Floats, threads: int
) -> None: ...
def mix_halves(
    weights: Floats, bits: Sequence[NDArray[np.int16]], sum: Floats, threads: int
) -> None: ...
def to_columns(
    matrices: Floats, bases: Floats, ranks: Ranks, columns: Floats, threads: int
) -> None: ...
def add_columns(
    matrices: Floats, bases: Floats, ranks: Ranks, columns: Floats, threads: int
) -> None: ...
def to_planes(
    columns: Floats, bits: Bytes, spreads: Floats, planes: Planes, steps: Bytes, threads: int
) -> None: ...
def mix_planes(
    factors: Floats, bits: Bytes, planes: Sequence[Planes], sum: Floats, threads: int
) -> None: ...
def rotate(keys: Floats, cosines: Floats, sines: Floats, threads: int) -> None: ...
def attention_by_region(
    queries: Floats,
    keys: Sequence[Stored],
    owners: NDArray[np.int64],
    weights: Floats,
    threads: int,
) -> None: ...

class LanguageModel:
    def __init__(self, config: object, arrays: dict[str, NDArray[Any]], threads: int) -> None:
        """`config` is a model.config.Config, and `arrays` are its packed weights."""

    def forward(self, pieces: Sequence[tuple[Any, ...]]) -> None:
        """Read the next tokens of several sequences, each a `Piece` of engine/native/passes.py."""
