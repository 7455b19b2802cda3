"""The sum: S = P + Σ w_k·(F_k - P), where P is the state after the shared prefix."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from statecache.codec.packing import Packed, unpack_part, weighted_sum
from statecache.compose.weights import state_weights, tail_weights
from statecache.model.state import Floats, Recurrent, State


def compose(
    method: str, chunks: Sequence[Packed], relevance: Floats, prefix: State | None, threads: int = 1
) -> State:
    """One state for `chunks`, the most relevant last. `prefix` is None where P is zero."""
    log_decays = np.stack([chunk["log_decay"] for chunk in chunks])
    relevance = (relevance / relevance.sum()).astype(np.float32)
    if method == "max":
        ssm = reduce(np.maximum, (unpack_part(chunk, "ssm") for chunk in chunks))
    else:
        weights = state_weights(method, log_decays, relevance)
        ssm = weighted_sum(weights, chunks, threads)
        if prefix is not None:  # every F_k holds the prefix, which must count once
            ssm += (1 - weights.sum(0))[..., None, None] * prefix.ssm
    conv = np.zeros(chunks[0]["conv"].shape, np.float32)
    for weight, chunk in zip(tail_weights(method, relevance), chunks, strict=True):
        conv += weight * unpack_part(chunk, "conv")
    return Recurrent(ssm, conv, log_decays.sum(0))
