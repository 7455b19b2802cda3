"""Fast operations on plain arrays: in C++ where the extension was built, otherwise in numpy."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from statecache.arrays import Floats
from statecache.kernels import plain
from statecache.kernels.plain import Bytes, Halves, Planes, Ranks, Stored

# An extension that is there but cannot be loaded is an error, not a reason to be slow.
_BUILT = find_spec("statecache.kernels.compiled") is not None
if _BUILT:
    from statecache.kernels import compiled

Scalar = TypeVar("Scalar", bound=np.generic)


def instruction_set() -> str | None:
    """`vnni`, `avx512`, `avx2`, `sdot`, `neon` or `portable`; None without the extension."""
    return compiled.instruction_set() if _BUILT else None


def quantize(values: Floats, threads: int = 1) -> tuple[Bytes, Floats]:
    """Round `values`, (..., rows, columns), to int8 times a scale per column, (..., 1, columns).

    A column that holds NaN or infinity gets a scale that is not finite.
    """
    if not _BUILT:
        return plain.quantize(values, threads)
    ints = np.empty(values.shape, np.int8)
    scales = np.empty((*values.shape[:-2], 1, *values.shape[-1:]), np.float32)
    compiled.quantize(_dense(values), ints, scales, threads)
    return ints, scales


def mix(
    weights: Floats, values: Sequence[Bytes], scales: Sequence[Floats], threads: int = 1
) -> Floats:
    """The sum over k of `weights[k] * scales[k] * values[k]`. A head of weight 0 is not read.

    weights  (states, layers, heads)
    values   each (layers, heads, head_dim, d_state), like the result
    scales   each (layers, heads, 1, d_state)
    """
    if not _BUILT:
        return plain.mix(weights, values, scales, threads)
    if not values:
        raise ValueError("there are no states to mix")
    total = np.empty(values[0].shape, np.float32)
    compiled.mix(_dense(weights), [*map(_dense, values)], [*map(_dense, scales)], total, threads)
    return total


def mix_halves(weights: Floats, values: Sequence[Halves], threads: int = 1) -> Floats:
    """The sum over k of `weights[k] * values[k]`, which are finite.

    weights  (states, matrices)
    values   each (matrices, size), like the result
    """
    if not _BUILT:
        return plain.mix_halves(weights, values, threads)
    if not values:
        raise ValueError("there are no states to mix")
    if any(halves.dtype != np.float16 for halves in values):
        raise TypeError("values must have dtype float16")
    total = np.empty(values[0].shape, np.float32)
    bits = [_dense(halves).view(np.int16) for halves in values]  # C++17 has no float16
    compiled.mix_halves(_dense(weights), bits, total, threads)
    return total


def to_columns(matrices: Floats, bases: Floats, ranks: Ranks, threads: int = 1) -> Floats:
    """Each matrix times the first few vectors of its basis: (the sum of `ranks`, padded rows).

    matrices  (count, rows, size)
    bases     (groups, size, size), of which each serves a run of matrices
    ranks     (count,)
    """
    if not _BUILT:
        return plain.to_columns(matrices, bases, ranks, threads)
    columns = np.empty((ranks.sum(), plain.padded(matrices.shape[1])), np.float32)
    compiled.to_columns(_dense(matrices), _dense(bases), _dense(ranks), columns, threads)
    return columns


def add_columns(
    matrices: Floats, bases: Floats, ranks: Ranks, columns: Floats, threads: int = 1
) -> None:
    """The way back, for orthonormal bases. It adds to `matrices`, which are contiguous."""
    if not _BUILT:
        return plain.add_columns(matrices, bases, ranks, columns, threads)
    return compiled.add_columns(matrices, _dense(bases), _dense(ranks), _dense(columns), threads)


def to_planes(
    columns: Floats, bits: Bytes, spreads: Floats, threads: int = 1
) -> tuple[Planes, Bytes]:
    """Round each of `columns`, (count, padded rows), to `bits`, as (level - middle)·step size.

    A column's levels take one row of the planes for each bit, the lowest first. Its step is a byte,
    which `plain.step_sizes` takes as relative to its spread.
    """
    if not _BUILT:
        return plain.to_planes(columns, bits, spreads, threads)
    planes = np.empty((bits.sum(), columns.shape[-1] // 8), np.uint8)
    steps = np.empty(len(columns), np.int8)
    compiled.to_planes(_dense(columns), _dense(bits), _dense(spreads), planes, steps, threads)
    return planes, steps


def mix_planes(factors: Floats, bits: Bytes, planes: Sequence[Planes], threads: int = 1) -> Floats:
    """The sum over k of `factors[k] * (levels[k] - middle)`, for what `to_planes` gave.

    factors  (states, columns)
    bits     (columns,), each from 1 to 8
    planes   each (the sum of `bits`, bytes); the result is (columns, 8 * bytes)
    """
    if not _BUILT:
        return plain.mix_planes(factors, bits, planes, threads)
    if not planes:
        raise ValueError("there are no states to mix")
    total = np.empty((len(bits), 8 * planes[0].shape[-1]), np.float32)
    compiled.mix_planes(_dense(factors), _dense(bits), [*map(_dense, planes)], total, threads)
    return total


def rotate(keys: Floats, angles: Floats, threads: int = 1) -> None:
    """`arrays.rotated` in place, and the same to the bit.

    keys    (..., tokens, head_dim), contiguous
    angles  (tokens, head_dim / 2)
    """
    if not _BUILT:
        return plain.rotate(keys, angles, threads)
    by_head = keys.reshape(-1, *keys.shape[-2:], copy=False)
    return compiled.rotate(by_head, np.cos(angles), np.sin(angles), threads)


def attention_by_region(
    queries: Floats,
    keys: Sequence[Stored],
    owners: NDArray[np.int64],
    regions: int,
    threads: int = 1,
) -> Floats:
    """One softmax over all the segments of `keys`, summed by region: (heads, queries, regions).

    queries  (heads, queries, head_dim)
    keys     each (heads, tokens, head_dim), with its scales
    owners   (all tokens,): the region of each
    """
    if not _BUILT:
        return plain.attention_by_region(queries, keys, owners, regions, threads)
    weights = np.empty((*queries.shape[:-1], regions), np.float32)
    segments = [for_compiled(*segment) for segment in keys]
    compiled.attention_by_region(_dense(queries), segments, _dense(owners), weights, threads)
    return weights / weights.sum(-1, keepdims=True)


def for_compiled(values: NDArray[Any], scales: Floats) -> Stored:
    """With float16 as its bits, since C++17 has no such type."""
    values = _dense(values)
    return values.view(np.int16) if values.dtype == np.float16 else values, _dense(scales)


def _dense(array: NDArray[Scalar]) -> NDArray[Scalar]:
    """`array` itself if C++ can read it, else a copy. A view of a file may be misaligned."""
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()
