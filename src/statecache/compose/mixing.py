"""Composing each kind of memory. For recurrent layers that is a sum,

    S = P + Σ w_k·(F_k - P)

where P is the state after the shared prefix.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from statecache.arrays import Floats
from statecache.codec.packing import calibration_of, decoded, unpack_part, weighted_sum
from statecache.compose.methods import Method, method_named
from statecache.errors import UsageError
from statecache.model.config import Config
from statecache.model.state import KVCache, Packed, Recurrent, State, weighted
from statecache.settings import Settings


class Mixture(NamedTuple):
    """The terms of the sum, left for an engine to add up where it computes."""

    states: Sequence[Packed]  # of one codec
    weights: Floats  # (states, layers, decays)
    tail_weights: Floats  # (states,)
    prefix: Floats | None  # P, unless it is zero
    keys: Sequence[str]  # of the states, if they have any

    @property
    def prefix_weights(self) -> Floats:
        """Every F_k holds the prefix, which must count once."""
        return 1 - self.weights.sum(0)


class Composed(NamedTuple):
    """A `State` whose recurrent part may still have to be summed."""

    recurrent: Recurrent[Floats] | Mixture | None
    attended: KVCache


def compose(
    name: str,
    chunks: Sequence[Packed],
    relevance: Floats,
    prefix: State | None,
    keys: Sequence[str] = (),
) -> Composed:
    """The state after `chunks`, the most relevant last, by the method `name`."""
    method, relevance = method_named(name), (relevance / relevance.sum()).astype(np.float32)
    (before, attended), recurrent = prefix or State(None), None
    if "keys" in chunks[0]:
        attended = method.attend(attended, chunks, relevance)
    if "log_decay" in chunks[0]:
        recurrent = _mix(method, chunks, relevance, before.ssm if before else None, keys)
    return Composed(recurrent, attended)


def check_method(config: Config, settings: Settings, is_flag: bool = False) -> None:
    """Refuse a method that cannot apply to the model, or a flag that would have no effect."""
    name, model = settings.compose, f"this {config.family} model"
    differs_in = method_named(name).differs_in
    if differs_in == "attended" and not config.attention:
        reason = f"is for keys and values, and {model} has none"
    elif name == "piconcat-r" and config.attention and not config.hybrid:
        reason = f"averages whole states, which the attention layers of {model} do not allow"
    elif is_flag and differs_in == "recurrent" and not config.has_states:
        reason = f"weighs recurrent states, and {model} has only keys and values"
    elif settings.normalise and not config.has_states:
        raise UsageError(f"--normalise scales recurrent states, and {model} has none: leave it out")
    else:
        return
    raise UsageError(f"--compose {name} {reason}: use picaso-r, the default, or concat")


def normalise_states(chunks: Sequence[Packed]) -> list[Packed]:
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


def add_up(start: State | Composed, threads: int = 1) -> State:
    """On the CPU."""
    mixture = start.recurrent
    if not isinstance(mixture, Mixture):
        return State(mixture, start.attended)
    states, weights, tails, prefix, _ = mixture
    if calibration := calibration_of(states[0]):
        ssm, conv = calibration.mix(weights, tails, states, threads)
    else:
        ssm = weighted_sum("ssm", weights, states, threads)
        conv = weighted_sum("conv", tails[:, None], states, threads)
    if prefix is not None:
        for total, shares, layer in zip(ssm, mixture.prefix_weights, prefix, strict=True):
            total += weighted(layer, shares)  # a layer's product stays in the cache
    return State(_completed(ssm, conv, states), start.attended)


def _mix(
    method: Method,
    chunks: Sequence[Packed],
    relevance: Floats,
    prefix: Floats | None,
    keys: Sequence[str],
) -> Recurrent[Floats] | Mixture:
    tails = method.tails(relevance)
    if method.pool:
        chunks = [*map(decoded, chunks)]
        return _completed(method.pool(chunks), weighted_sum("conv", tails[:, None], chunks), chunks)
    assert method.weights
    log_decays = np.stack([chunk["log_decay"] for chunk in chunks])
    return Mixture(chunks, method.weights(log_decays, relevance), tails, prefix, keys)


def _completed(ssm: Floats, conv: Floats, chunks: Sequence[Packed]) -> Recurrent[Floats]:
    return Recurrent(ssm, conv, np.sum([chunk["log_decay"] for chunk in chunks], axis=0))
