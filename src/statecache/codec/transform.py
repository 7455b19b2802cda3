"""Transform coding of each head's vectors, such as its keys (after KVTC, arXiv 2511.01815).

A vector is its head's mean plus a sum of components, whose coefficients have unit variance. An
error e costs eᵀ·M·e, where M is the head's sensitivity. The components make both M and the
covariance diagonal, so each has an importance of its own, by which it gets its bits.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from statecache import kernels
from statecache.arrays import Floats
from statecache.codec.profile import TINY
from statecache.kernels.plain import STEPS_PER_OCTAVE, Bytes, Halves, Planes, padded, step_sizes

# The share of its mean eigenvalue that is added to a matrix, which a small sample leaves singular.
COVARIANCE_RIDGE, SENSITIVITY_RIDGE = 0.003, 0.1
MIN_VARIANCE = 1e-6  # so that components stay within float16
_PLACES = np.arange(8, dtype=np.uint8)[:, None]  # of the rows in a byte of a plane


class Basis(NamedTuple):
    mean: Floats  # (heads, 1, size), or with a row for each of a head's vectors
    components: Halves  # (heads, size, size): rows, the most important first
    importance: Floats  # (heads, size): the loss if one is dropped


class CodedVectors(NamedTuple):
    """A plane has one bit of one kept coefficient, for each row. No row is padding."""

    planes: Planes  # (planes, rows // 8)
    rest: Planes  # (rows % 8, planes / 8): a row's bits together, for those that fill no byte
    steps: Bytes  # (kept coefficients,)


class VectorMoments:
    """The mean and the covariance of each head's vectors, which come a chunk at a time."""

    def __init__(self, *, mean_by_row: bool = False) -> None:
        self._mean_by_row, self._count = mean_by_row, 0
        self._sums: np.ndarray = np.zeros(())
        self._grams: np.ndarray = np.zeros(())

    def add(self, vectors: Floats) -> None:
        """(heads, rows, size)"""
        exact = vectors.astype(np.float64)
        self._count += vectors.shape[1]
        self._sums = self._sums + (exact if self._mean_by_row else exact.sum(1, keepdims=True))
        self._grams = self._grams + exact.mT @ exact

    def basis(self, sensitivity: Floats) -> Basis:
        """`sensitivity` is (heads, size, size)."""
        rows = self._sums.shape[1]
        mean = self._sums * rows / self._count
        covariance = self._grams / self._count - mean.mT @ mean / rows
        root = np.linalg.cholesky(_ridged(covariance, COVARIANCE_RIDGE, MIN_VARIANCE))
        losses, axes = np.linalg.eigh(root.mT @ _ridged(sensitivity, SENSITIVITY_RIDGE) @ root)
        return Basis(
            mean.astype(np.float32),
            (root @ axes).mT[:, ::-1].astype(np.float16),
            losses[:, ::-1].clip(0).astype(np.float32),
        )


class Transform:
    def __init__(self, basis: Basis, bits: Bytes) -> None:
        """`bits` are like the basis's importance, and so never rise within a head."""
        self.basis, self.bits = basis, bits
        self._components = basis.components.astype(np.float32)
        self._ranks, self._depths = np.count_nonzero(bits, axis=1), bits[bits > 0]
        self._spreads = np.ones(len(self._depths), np.float32)

    @cached_property
    def _duals(self) -> Floats:
        return np.linalg.inv(self._components).mT.copy()

    def coded_bytes(self, rows: int) -> int:
        """At most."""
        return len(self._depths) + rows * math.ceil(self._depths.sum() / 8)

    def encode(self, vectors: Floats, threads: int = 1) -> CodedVectors:
        """(heads, rows, size)"""
        columns = kernels.to_columns(vectors - self.basis.mean, self._duals, self._ranks, threads)
        planes, _ = kernels.to_planes(columns, self._depths, self._spreads, threads)
        levels = kernels.mix_planes(self._spreads[None], self._depths, [planes], threads)
        steps = _unbiased_steps(columns, levels)
        whole, more = divmod(vectors.shape[1], 8)
        rest = planes[:, whole : whole + 1].T >> _PLACES[:more] & 1
        return CodedVectors(planes[:, :whole].copy(), np.packbits(rest, 1, "little"), steps)

    def decode(self, coded: CodedVectors, threads: int = 1) -> Floats:
        (count, whole), more = coded.planes.shape, len(coded.rest)
        rows = 8 * whole + more
        planes = np.zeros((count, padded(rows) // 8), np.uint8)
        planes[:, :whole] = coded.planes
        if more:
            rest = np.unpackbits(coded.rest, 1, count, "little") << _PLACES[:more]
            planes[:, whole] = np.bitwise_or.reduce(rest)
        factors = step_sizes(coded.steps, self._spreads)[None]
        columns = kernels.mix_planes(factors, self._depths, [planes], threads)
        heads, _, size = self.basis.mean.shape
        vectors = np.broadcast_to(self.basis.mean, (heads, rows, size)).copy()
        kernels.add_columns(vectors, self._components, self._ranks, columns, threads)
        return vectors


def _unbiased_steps(columns: Floats, levels: Floats) -> Bytes:
    """Those that make each column's error orthogonal to it.

    The steps of least error shrink a column, at one bit by a third. That flattens attention and
    weakens its output, while errors that are only noise average out.
    """
    sizes = np.vecdot(columns, columns) / (np.vecdot(columns, levels) + TINY) + TINY
    return np.rint(STEPS_PER_OCTAVE * np.log2(sizes)).clip(-128, 127).astype(np.int8)


def _ridged(matrices: np.ndarray, share: float, least: float = 0.0) -> np.ndarray:
    size = matrices.shape[-1]
    ridge = share * np.linalg.trace(matrices) / size + least
    return matrices + ridge[:, None, None] * np.eye(size)
