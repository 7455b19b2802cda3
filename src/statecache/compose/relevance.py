"""How relevant each chunk is taken to be. Irrelevant states dilute the one that matters."""

from collections.abc import Sequence

import numpy as np

from statecache.model.state import Floats

LEAST_LOG_RELEVANCE = -40.0  # so that any subset can still be scaled to sum to 1


def uniform(count: int) -> Floats:
    return np.full(count, 1 / max(count, 1), np.float32)


def from_scores(scores: Sequence[float], gamma: float) -> Floats:
    """softmax(gamma · score)."""
    logits = gamma * (np.array(scores) - max(scores))
    shares = np.exp(logits.clip(LEAST_LOG_RELEVANCE))
    return np.asarray(shares / shares.sum(), np.float32)
