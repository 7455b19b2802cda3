"""The kernels' twins in numpy, which run when the extension is absent. They use one thread."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from statecache.arrays import Floats, rotated, softmax

Halves = NDArray[np.float16]
Bytes = NDArray[np.int8]
Planes = NDArray[np.uint8]
Ranks = NDArray[np.int64]
# Keys or values in their own type, (..., tokens, head_dim), and their scales, (..., 1, head_dim).
Stored = tuple[NDArray[Any], Floats]

WORD_BITS = 16  # a column is padded with zeros to a multiple of this
STEPS_PER_OCTAVE = 8
# Steps to try, below the one that clips nothing: at few bits it pays to clip the largest values.
TRIED_STEPS = (0, 2, 5)


def quantize(values: Floats, threads: int = 1) -> tuple[Bytes, Floats]:
    _check("values", values, np.float32, values.shape)
    scales = np.abs(values).max(-2, keepdims=True, initial=0) / np.float32(127)
    scales[scales < np.finfo(np.float32).smallest_normal] = 0
    usable = np.isfinite(scales) & (scales > 0)
    ratios = np.divide(values, scales, out=np.zeros_like(values), where=usable)
    return np.rint(ratios).astype(np.int8, order="C"), scales


def mix(
    weights: Floats, values: Sequence[Bytes], scales: Sequence[Floats], threads: int = 1
) -> Floats:
    if not values:
        raise ValueError("there are no states to mix")
    layers, heads, _, d_state = values[0].shape
    _check("weights", weights, np.float32, (len(values), layers, heads))
    total = np.zeros(values[0].shape, np.float32)
    for weight, ints, scale in zip(weights[..., None, None], values, scales, strict=True):
        _check("values", ints, np.int8, total.shape)
        _check("scales", scale, np.float32, (layers, heads, 1, d_state))
        total += weight * np.where(weight == 0, 0, scale) * ints
    return total


def mix_halves(weights: Floats, values: Sequence[Halves], threads: int = 1) -> Floats:
    if not values:
        raise ValueError("there are no states to mix")
    matrices, _ = values[0].shape
    _check("weights", weights, np.float32, (len(values), matrices))
    total = np.zeros(values[0].shape, np.float32)
    for weight, halves in zip(weights[..., None], values, strict=True):
        _check("values", halves, np.float16, total.shape)
        total += weight * halves
    return total


def padded(rows: int) -> int:
    return rows + -rows % WORD_BITS


def to_columns(matrices: Floats, bases: Floats, ranks: Ranks, threads: int = 1) -> Floats:
    columns = np.zeros((ranks.sum(), padded(matrices.shape[1])), np.float32)
    for matrix, basis, own in _by_matrix(matrices, bases, ranks, columns):
        own[:] = basis @ matrix.T
    return columns


def add_columns(
    matrices: Floats, bases: Floats, ranks: Ranks, columns: Floats, threads: int = 1
) -> None:
    for matrix, basis, own in _by_matrix(matrices, bases, ranks, columns):
        matrix += own.T @ basis


def _by_matrix(
    matrices: Floats, bases: Floats, ranks: Ranks, columns: Floats
) -> Iterator[tuple[Floats, Floats, Floats]]:
    count, rows, _ = matrices.shape
    _check("columns", columns, np.float32, (ranks.sum(), padded(rows)))
    for at, own in enumerate(np.split(columns[:, :rows], np.cumsum(ranks)[:-1])):
        yield matrices[at], bases[at * len(bases) // count, : len(own)], own


def step_sizes(steps: Bytes, spreads: Floats) -> Floats:
    return spreads * np.exp2(steps / np.float32(STEPS_PER_OCTAVE))


def to_planes(
    columns: Floats, bits: Bytes, spreads: Floats, threads: int = 1
) -> tuple[Planes, Bytes]:
    top = np.exp2(bits, dtype=np.float32)[:, None] - 1
    clipping_nothing = np.abs(columns).max(1, initial=1e-30) / (spreads * (top[:, 0] + 1) / 2)
    widest = np.ceil(STEPS_PER_OCTAVE * np.log2(clipping_nothing))
    tried = np.stack([widest - less for less in TRIED_STEPS]).clip(-128, 127).astype(np.int8)

    def rounded(steps: Bytes) -> tuple[Floats, Floats]:
        """The levels, and each column's squared error."""
        sizes = step_sizes(steps, spreads)
        exact = columns / sizes[:, None] + top / 2
        levels = np.rint(exact).clip(0, top)
        return levels, ((exact - levels) ** 2).sum(1) * (sizes / spreads) ** 2

    steps = np.choose(np.argmin([rounded(steps)[1] for steps in tried], axis=0), tried)
    every = np.unpackbits(rounded(steps)[0].astype(np.uint8)[:, None], 1, bitorder="little")
    return np.packbits(every[np.arange(8) < bits[:, None]], 1, bitorder="little"), steps


def mix_planes(factors: Floats, bits: Bytes, planes: Sequence[Planes], threads: int = 1) -> Floats:
    if not planes:
        raise ValueError("there are no states to mix")
    _check("factors", factors, np.float32, (len(planes), len(bits)))
    is_used = np.arange(8) < bits[:, None]
    every = np.zeros((len(bits), 8, planes[0].shape[-1]), np.uint8)
    total = np.zeros((len(bits), 8 * every.shape[-1]), np.float32)
    for factor, own in zip(factors, planes, strict=True):
        _check("planes", own, np.uint8, (is_used.sum(), every.shape[-1]))
        every[is_used] = own
        levels = np.packbits(np.unpackbits(every, 2, bitorder="little"), 1, bitorder="little")[:, 0]
        total += factor[:, None] * (levels - (np.exp2(bits, dtype=np.float32)[:, None] - 1) / 2)
    return total


def rotate(keys: Floats, angles: Floats, threads: int = 1) -> None:
    keys[:] = rotated(keys, angles)


def attention_by_region(
    queries: Floats,
    keys: Sequence[Stored],
    owners: NDArray[np.int64],
    regions: int,
    threads: int = 1,
) -> Floats:
    exact = np.concatenate([values * scales for values, scales in keys], axis=1)
    return softmax(queries @ exact.mT) @ np.eye(regions, dtype=np.float32)[owners]


def _check(name: str, array: NDArray[np.generic], dtype: type, shape: tuple[int, ...]) -> None:
    if array.dtype != dtype:
        raise TypeError(f"{name} has dtype {array.dtype}, not {dtype.__name__}")
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, not {shape}")
