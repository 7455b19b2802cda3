"""Sharing out bits among the columns of a transform, by reverse water-filling."""

import numpy as np
from numpy.typing import NDArray

from statecache.arrays import Floats
from statecache.kernels.plain import Bytes

EVERY_DEPTH = np.arange(9, dtype=np.int8)
# The share of a normal variable's variance that the best even steps lose (Max, 1960).
_LOST_AT_DEPTH = np.array([1, 0.363, 0.119, 0.0374, 0.0115, 0.0035, 0.00104, 0.0003, 0.00009])


def lost_at(bits: Bytes) -> NDArray[np.float64]:
    return _LOST_AT_DEPTH[bits]


def column_bytes(bits: Bytes, rows: int) -> NDArray[np.float64]:
    """Of its planes and its step."""
    return bits.astype(np.float64) * rows / 8 + (bits > 0)


def allocate(
    importance: Floats,
    depths: Bytes,
    sizes: NDArray[np.float64],
    tolerance: float,
    max_bytes: int | None,
) -> Bytes:
    """The fewest bytes whose expected loss is within `tolerance`, or the best use of `max_bytes`.

    `sizes` are each column's bytes at each of the `depths`. Of two columns of one size, the more
    important never gets fewer bits, nor does the earlier of two equals.
    """
    savings = importance[:, None] * -np.diff(lost_at(depths))  # (columns, raises)
    costs = np.broadcast_to(np.diff(sizes), savings.shape)
    order = np.argsort(-savings / costs, axis=None, kind="stable")
    if max_bytes is None:
        saved = np.cumulative_sum(savings.flat[order], include_initial=True)
        count = np.searchsorted(saved, importance.sum(dtype=np.float64) - tolerance)
    else:
        count = np.searchsorted(np.cumsum(costs.flat[order]), max_bytes, side="right")
    raised = order[: min(int(count), np.count_nonzero(savings))] // savings.shape[1]
    return depths[np.bincount(raised, minlength=len(savings))]
