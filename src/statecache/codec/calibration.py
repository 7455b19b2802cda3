"""The codec `auto` for Mamba-2 states: each column of a profile has its own bit depth.

All states share the mean and the bases, so a mixture is added up column by column, and only the sum
is turned back into a state.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from statecache import kernels
from statecache.arrays import Floats
from statecache.codec.allocation import column_bytes
from statecache.codec.profile import Profile, tail_columns
from statecache.kernels.plain import Bytes, padded, step_sizes
from statecache.model.state import Packed, Recurrent
from statecache.store.config import StateSize


class Coded(dict[str, NDArray[Any]]):
    """A packed state with `planes` and `steps` for `ssm` and `conv`, and its calibration."""

    def __init__(self, calibration: "Calibration", parts: Packed) -> None:
        super().__init__(parts)
        self.calibration = calibration

    def unpack(self) -> Recurrent[Floats]:
        ones = np.ones((1, *self["log_decay"].shape), np.float32)
        return Recurrent(*self.calibration.mix(ones, ones[:, 0, 0], [self]), self["log_decay"])


class Calibration:
    replaces = ("ssm", "conv")

    def __init__(self, profile: Profile, bits: Bytes) -> None:
        """`bits` has the depth of each of the profile's columns, 0 for one that is dropped."""
        self.profile, self.bits = profile, bits
        layers, heads, self.head_dim, d_state = profile.mean_ssm.shape
        self.kept = np.flatnonzero(bits)
        self.depths, self.spreads = bits[self.kept], profile.spreads[self.kept]
        self.bases = profile.bases.astype(np.float32).reshape(-1, d_state, d_state)
        # Whose weight a kept column takes: its head's, or the tails', which comes after them all.
        self._owners = np.minimum(self.kept // d_state, layers * heads)
        self.ranks = np.bincount(self._owners, minlength=layers * heads + 1)[:-1]
        self._first_tail = self.ranks.sum()
        self.row_scales = np.ones((len(self.kept), padded(self.head_dim)), np.float32)
        of_heads = self._owners[: self._first_tail]
        by_head = profile.row_scales.reshape(-1, self.head_dim)
        self.row_scales[: len(of_heads), : self.head_dim] = by_head[of_heads]
        self._kept_tails = self.kept[self._first_tail :] - layers * heads * d_state
        self._tail_count = len(bits) - layers * heads * d_state

    @classmethod
    def from_arrays(cls, arrays: Packed) -> "Calibration":
        return cls(Profile.from_arrays(arrays), arrays["bits"])

    def arrays(self) -> Packed:
        return self.profile.arrays() | {"bits": self.bits}

    def size(self) -> StateSize:
        """Of the parts that it makes."""
        return StateSize(int(column_bytes(self.bits, padded(self.head_dim)).sum()), 0)

    @cached_property
    def mean_columns(self) -> Floats:
        profile = self.profile
        return self._columns(profile.mean_ssm * profile.mean_scale, profile.mean_conv, 1)

    def pack(self, state: Recurrent[Floats], threads: int = 1) -> Coded | None:
        """None if what would be kept of it is not finite."""
        columns = self._columns(state.ssm, state.conv, threads)
        columns -= self.mean_columns
        columns /= self.row_scales
        if not (np.isfinite(columns).all() and np.isfinite(state.log_decay).all()):
            return None
        planes, steps = kernels.to_planes(columns, self.depths, self.spreads, threads)
        return Coded(self, {"planes": planes, "steps": steps, "log_decay": state.log_decay})

    def factors(self, weights: Floats, tail_weights: Floats, states: Sequence[Packed]) -> Floats:
        """(states, kept columns): what one level of each adds to a mixture."""
        by_owner = np.column_stack([weights.reshape(len(weights), -1), tail_weights])
        steps = np.stack([state["steps"] for state in states])
        return by_owner.take(self._owners, axis=1) * step_sizes(steps, self.spreads)

    def mix(
        self, weights: Floats, tail_weights: Floats, states: Sequence[Packed], threads: int = 1
    ) -> tuple[Floats, Floats]:
        """The weighted sums of `ssm` and `conv`, by (states, layers, heads) and by (states,)."""
        profile, factors = self.profile, self.factors(weights, tail_weights, states)
        columns = kernels.mix_planes(factors, self.depths, [s["planes"] for s in states], threads)
        columns *= self.row_scales

        ssm = kernels.mix(weights.sum(0)[None], [profile.mean_ssm], [profile.mean_scale], threads)
        heads = ssm.reshape(-1, *ssm.shape[2:])
        kernels.add_columns(heads, self.bases, self.ranks, columns[: self._first_tail], threads)
        conv = tail_weights.sum() * profile.mean_conv
        if len(self._kept_tails):
            tails = np.zeros((self._tail_count, padded(self.head_dim)), np.float32)
            tails[self._kept_tails] = columns[self._first_tail :]
            conv.mT[:] += tails.reshape(len(conv), -1)[:, : conv[0].size].reshape(conv.mT.shape)
        return ssm, conv

    def _columns(self, ssm: Floats, conv: Floats, threads: int) -> Floats:
        heads = kernels.to_columns(ssm.reshape(-1, *ssm.shape[2:]), self.bases, self.ranks, threads)
        if not len(self._kept_tails):
            return heads
        tails = tail_columns(conv, self.head_dim).reshape(self._tail_count, -1)
        return np.concatenate([heads, tails[self._kept_tails]])
