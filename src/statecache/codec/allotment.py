"""How many bits each column gets: one more at a time, wherever a byte saves the most."""

import numpy as np

from statecache.codec.survey import Survey
from statecache.kernels.plain import Bytes, padded

DEPTHS = np.array([0, 2, 3, 4, 5, 6, 7, 8], np.int8)
# The share of a normal variable's variance that the best even steps lose (Max, 1960).
LOST_AT_DEPTH = np.array([1, 0.119, 0.0374, 0.0115, 0.0035, 0.00104, 0.0003, 0.00009])


def allot(survey: Survey, tolerance: float, most_bytes: int | None = None) -> Bytes:
    """The fewest bytes whose expected loss is within `tolerance`, or the best use of `most_bytes`.

    Worths never rise within a head, so the columns that it keeps are its first.
    """
    costs = np.diff(_bytes_at_depth(survey))
    savings = survey.worths[:, None] * -np.diff(LOST_AT_DEPTH)  # (columns, raises)
    order = np.argsort(-savings / costs, axis=None, kind="stable")
    column, which = np.divmod(order, len(costs))
    if most_bytes is None:
        saved = np.cumulative_sum(savings[column, which], include_initial=True)
        count = np.searchsorted(saved, survey.worths.sum(dtype=np.float64) - tolerance)
    else:
        count = np.searchsorted(
            np.cumsum(costs[which]), most_bytes - log_decay_bytes(survey), side="right"
        )
    useful = column[: min(int(count), np.count_nonzero(savings))]
    return DEPTHS[np.bincount(useful, minlength=len(savings))]


def expected_loss(survey: Survey, bits: Bytes) -> float:
    return float(survey.worths @ LOST_AT_DEPTH[np.searchsorted(DEPTHS, bits)])


def state_bytes(survey: Survey, bits: Bytes) -> int:
    columns = _bytes_at_depth(survey)[np.searchsorted(DEPTHS, bits)]
    return int(columns.sum()) + log_decay_bytes(survey)


def log_decay_bytes(survey: Survey) -> int:
    """What a state takes with no column at all."""
    return 4 * survey.mean_ssm[..., 0, 0].size


def _bytes_at_depth(survey: Survey) -> np.typing.NDArray[np.int64]:
    """Of one column: its planes and its step."""
    return DEPTHS.astype(np.int64) * padded(survey.mean_ssm.shape[2]) // 8 + (DEPTHS > 0)
