"""The sum: S = P + Σ w_k·(F_k - P), where P is the state after the shared prefix."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from statecache.codec.packing import Packed, calibration_of, decoded, unpack_part, weighted_sum
from statecache.compose.weights import state_weights, tail_weights
from statecache.model.state import Floats, Recurrent, State


class Mixture(NamedTuple):
    """The terms of the sum, left for an engine to add up where it computes."""

    states: Sequence[Packed]  # of one codec
    weights: Floats  # (states, layers, heads)
    tail_weights: Floats  # (states,)
    prefix: State | None  # None where P is zero
    keys: Sequence[str]  # of the states, if they have any

    @property
    def prefix_weights(self) -> Floats:
        """Every F_k holds the prefix, which must count once."""
        return 1 - self.weights.sum(0)


def compose(
    method: str,
    chunks: Sequence[Packed],
    relevance: Floats,
    prefix: State | None,
    keys: Sequence[str] = (),
) -> State | Mixture:
    """Where to start after `chunks`, the most relevant last. Only `max` is not a mixture."""
    relevance = (relevance / relevance.sum()).astype(np.float32)
    tails = tail_weights(method, relevance)
    if method == "max":
        chunks = [*map(decoded, chunks)]
        ssm = reduce(np.maximum, (unpack_part(chunk, "ssm") for chunk in chunks))
        return _completed(ssm, weighted_sum("conv", tails[:, None], chunks), chunks)
    log_decays = np.stack([chunk["log_decay"] for chunk in chunks])
    return Mixture(chunks, state_weights(method, log_decays, relevance), tails, prefix, keys)


def equalised(chunks: Sequence[Packed]) -> list[Packed]:
    """The souping paper's normalising: in every head, each state takes the mean of their norms."""
    if not chunks:
        return []
    chunks = [*map(decoded, chunks)]
    norms = np.stack([np.linalg.matrix_norm(unpack_part(c, "ssm"), keepdims=True) for c in chunks])
    factors = norms.mean(0) / np.where(norms > 0, norms, np.inf)
    return [
        {**chunk, "ssm_scale": factor * chunk.get("ssm_scale", 1)}
        for chunk, factor in zip(chunks, factors, strict=True)
    ]


def add_up(start: State | Mixture, threads: int = 1) -> State:
    """On the CPU."""
    if not isinstance(start, Mixture):
        return start
    if calibration := calibration_of(start.states[0]):
        ssm, conv = calibration.mix(start.weights, start.tail_weights, start.states, threads)
    else:
        ssm = weighted_sum("ssm", start.weights, start.states, threads)
        conv = weighted_sum("conv", start.tail_weights[:, None], start.states, threads)
    if start.prefix is not None:
        for total, weights, layer in zip(ssm, start.prefix_weights, start.prefix.ssm, strict=True):
            total += weights[:, None, None] * layer  # a layer's product stays in the cache
    return _completed(ssm, conv, start.states)


def _completed(ssm: Floats, conv: Floats, chunks: Sequence[Packed]) -> State:
    return Recurrent(ssm, conv, np.sum([chunk["log_decay"] for chunk in chunks], axis=0))
