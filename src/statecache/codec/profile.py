"""A profile of a Mamba-2 model's states on a corpus, with each column's importance."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from statecache import kernels
from statecache.arrays import Floats
from statecache.codec.allocation import allocate, column_bytes, lost_at
from statecache.kernels.plain import Bytes, Halves, padded
from statecache.model.config import Config
from statecache.model.state import Packed, Recurrent, recurrent_shapes

TINY = 1e-30
STORED_IMPORTANCE = "worths"  # its name in files
MIN_ROW_SCALE = 1 / 64  # or a row that is near 0 in the sample could later swamp its column
DEPTHS = np.array([0, 2, 3, 4, 5, 6, 7, 8], np.int8)


class Profile(NamedTuple):
    mean_ssm: Bytes  # (layers, heads, head_dim, d_state), with `mean_scale` as in the int8 codec
    mean_scale: Floats
    mean_conv: Floats  # (layers, channels, d_conv - 1)
    # (layers, heads, head_dim), at most 1. A row that hardly varies may be read with a high gain,
    # so it is rounded as much more finely than its neighbours.
    row_scales: Floats
    bases: Halves  # (layers, groups, d_state, d_state): orthonormal rows, the most important first
    spreads: Floats  # (columns,): the root mean square of each
    importance: Floats  # (columns,): the loss if it is dropped. Within a head it never rises

    @classmethod
    def from_arrays(cls, arrays: Packed) -> "Profile":
        return cls._make(arrays[name] for name in (*cls._fields[:-1], STORED_IMPORTANCE))

    def arrays(self) -> dict[str, NDArray[Any]]:
        arrays = self._asdict()
        arrays[STORED_IMPORTANCE] = arrays.pop("importance")
        return arrays


class Moments:
    """The mean and the covariance of states, taken one at a time as they may be large."""

    def __init__(self, config: Config) -> None:
        self._layer, self._count, shapes = config.mamba2, 0, recurrent_shapes(config)
        self._sums = Recurrent(*(np.zeros(shape, np.float32) for shape in shapes))
        self._grams = np.zeros((*shapes.log_decay, *[self._layer.d_state] * 2), np.float32)
        self._row_squares = np.zeros_like(self._sums.ssm[..., 0])
        self._tail_squares = np.zeros_like(self._sums.conv)

    def add(self, state: Recurrent[Floats]) -> None:
        if not self._count:
            self._first = state  # subtracted from all, or a large mean would cost precision
        self._count += 1
        ssm, conv, _ = moved = [part - base for part, base in zip(state, self._first, strict=True)]
        for total, part in zip(self._sums, moved, strict=True):
            total += part
        for grams, layer in zip(self._grams, ssm, strict=True):
            grams += layer.mT @ layer
        self._row_squares += np.vecdot(ssm, ssm)
        self._tail_squares += conv * conv

    def mean(self) -> Recurrent[Floats]:
        pairs = zip(self._first, self._sums, strict=True)
        return Recurrent(*(base + total / np.float32(self._count) for base, total in pairs))

    def profile(self, head_importance: Floats, tail_importance: Floats) -> Profile:
        """The importances are (layers, heads) and (layers,). Columns share them by energy."""
        head_dim, mean = self._layer.head_dim, self.mean()
        layers = [
            self._basis(layer, importance) for layer, importance in enumerate(head_importance)
        ]
        bases, heads = map(np.stack, zip(*layers, strict=True))
        count = np.float32(self._count)
        variances = self._tail_squares / count - np.square(self._sums.conv / count)
        tails = tail_columns(variances, head_dim).sum(-1)

        def by_energy(importance: Floats, energies: Floats) -> Floats:
            energies = np.maximum(energies, 0)
            return importance[..., None] * (energies / (energies.sum(-1, keepdims=True) + TINY))

        falling = np.maximum.accumulate(by_energy(head_importance, heads)[..., ::-1], -1)[..., ::-1]
        importance = np.concatenate([falling, by_energy(tail_importance, tails)], axis=None)
        energies = np.concatenate([heads, tails], axis=None)
        return Profile(
            *(*kernels.quantize(mean.ssm), mean.conv, self._row_scales(), bases.astype(np.float16)),
            spreads=np.sqrt(np.maximum(energies / head_dim, TINY), dtype=np.float32),
            importance=importance.astype(np.float32),
        )

    def _row_scales(self) -> Floats:
        energies = self._row_squares - np.vecdot(self._sums.ssm, self._sums.ssm) / self._count
        shares = energies / (np.abs(energies.mean(-1, keepdims=True)) + TINY)
        return np.sqrt(shares.clip(MIN_ROW_SCALE**2, 1), dtype=np.float32)

    def _basis(
        self, layer: int, importance: Floats
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each group's basis, and in it each head's energy by column, (heads, d_state)."""
        groups, d_state = self._layer.groups, self._layer.d_state
        offset = self._sums.ssm[layer].astype(np.float64) / self._count
        covariances = self._grams[layer] / self._count - offset.mT @ offset
        weights = (importance + TINY) / (np.abs(np.linalg.trace(covariances)) + TINY)
        by_group = covariances.reshape(groups, -1, d_state, d_state)
        weighed = (weights.reshape(groups, -1, 1, 1) * by_group).sum(1)
        bases = np.linalg.eigh(weighed).eigenvectors.mT[:, ::-1]
        energies = np.vecdot(bases[:, None] @ by_group, bases[:, None])
        return bases, energies.reshape(-1, d_state)


def tail_columns(conv: Floats, head_dim: int) -> Floats:
    """(layers, columns, padded head_dim), ending in zeros. A column holds one token's channels."""
    flat, width = conv.mT.reshape(len(conv), -1), padded(head_dim)
    return np.pad(flat, ((0, 0), (0, -flat.shape[1] % width))).reshape(len(conv), -1, width)


def allocate_bits(profile: Profile, tolerance: float, max_bytes: int | None = None) -> Bytes:
    """Importance never rises within a head, so the columns that it keeps are its first."""
    sizes = column_bytes(DEPTHS, padded(profile.mean_ssm.shape[2]))
    for_columns = None if max_bytes is None else max_bytes - log_decay_bytes(profile)
    return allocate(profile.importance, DEPTHS, sizes, tolerance, for_columns)


def expected_loss(profile: Profile, bits: Bytes) -> float:
    return float(profile.importance @ lost_at(bits))


def log_decay_bytes(profile: Profile) -> int:
    """What a state takes with no column at all."""
    return 4 * profile.mean_ssm[..., 0, 0].size
