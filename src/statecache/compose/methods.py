"""The ways to compose states: PICASO (arXiv 2502.17605) and souping (arXiv 2505.24033).

To add one, give it an entry in `METHODS` and a name in `settings.MethodName`.

Chunks lie along the first axis, the most relevant last, and `a` holds their decays. The weights use
the array API, so training differentiates the same functions that `query` runs. No formula divides
by a decay, which on a fast head is exactly 0.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np

from statecache.arrays import Array, Floats, namespace
from statecache.codec.packing import segment_in, unpack_part
from statecache.compose.sets import join
from statecache.model.state import KVCache, KVSegment, Packed
from statecache.settings import TEXT_METHODS

# From log decays, (chunks, ..., layers, heads), and from relevance that sums to 1, (chunks, ...),
# to w in S = P + Σ w_k·(F_k - P), shaped like the first.
Weigh = Callable[[Array, Array], Array]


def with_relevance(from_decays: Callable[[Array], Array]) -> Weigh:
    """Scale what a chunk writes and erases by its strength: its relevance over the best one's.

    Equal relevance gives the paper's weights, and one-hot relevance that chunk's own state.
    """

    def weigh(log_decay: Array, relevance: Array) -> Array:
        xp, relevance = namespace(log_decay), relevance[..., None, None]
        strength = relevance / xp.max(relevance, axis=0)
        return strength * from_decays(1 - strength * (1 - xp.exp(log_decay)))

    return weigh


def products_before(a: Array) -> Array:
    return namespace(a).cumulative_prod(a, axis=0, include_initial=True)[:-1]


def products_after(a: Array) -> Array:
    xp = namespace(a)
    return xp.flip(products_before(xp.flip(a, axis=0)), axis=0)


class Method(NamedTuple):
    """A state is a sum with `weights`, or else what `pool` makes of the chunks' states."""

    weights: Weigh | None = None
    pool: Callable[[Sequence[Packed]], Floats] | None = None
    tails: Callable[[Array], Array] = lambda relevance: relevance  # the conv tails' weights
    attend: Callable[[KVCache, Sequence[Packed], Floats], KVCache] = join  # keys and values
    # The kind of memory for which it differs from the default method.
    differs_in: Literal["recurrent", "attended"] | None = "recurrent"

    @property
    def needs_host(self) -> bool:
        """Whether it runs on the CPU. Engines can only sum and join states on their device."""
        return self.pool is not None or self.attend is not join


def picaso_r(a: Array) -> Array:
    """n·w_k = 1 + a_(k+1)·(1 + a_(k+2)·(…))."""
    xp, n = namespace(a), a.shape[0]
    total = xp.ones_like(a)
    for distance in range(n - 1, 0, -1):
        total = 1 + xp.roll(a, -distance, axis=0) * total
    return total / n


def picaso_s(a: Array) -> Array:
    """w_k = ∫₀¹ Π_(j≠k) (1 - t + t·a_j) dt.

    The integrand is a polynomial of degree n - 1, so ⌈n/2⌉ Gauss-Legendre nodes are exact.
    """
    nodes, node_weights = np.polynomial.legendre.leggauss((a.shape[0] + 1) // 2)
    total = namespace(a).zeros_like(a)
    for t, share in zip(((nodes + 1) / 2).tolist(), (node_weights / 2).tolist(), strict=True):
        factors = 1 - t + t * a
        total = total + share * products_before(factors) * products_after(factors)
    return total


def _last_alone(relevance: Array) -> Array:
    return products_after(namespace(relevance).zeros_like(relevance))


def _mean(log_decay: Array, relevance: Array) -> Array:
    return relevance[..., None, None] * namespace(log_decay).ones_like(log_decay)


def _largest(chunks: Sequence[Packed]) -> Floats:
    return reduce(np.maximum, (unpack_part(chunk, "ssm") for chunk in chunks))


def _mean_kv(prefix: KVCache, chunks: Sequence[Packed], relevance: Floats) -> KVCache:
    """A position is the mean of the chunks that reach it."""
    lengths = [segment_in(chunk).tokens for chunk in chunks]
    weights = relevance[:, None] * (np.arange(max(lengths)) < np.array(lengths)[:, None])
    weights /= weights.sum(0)
    layers, heads, _, head_dim = chunks[0]["keys"].shape
    means = {}
    for part in ("keys", "values"):
        mean = means[part] = np.zeros((layers, heads, max(lengths), head_dim), np.float32)
        for chunk, shares, length in zip(chunks, weights, lengths, strict=True):
            mean[..., :length, :] += unpack_part(chunk, part) * shares[:length, None]
    return KVCache((*prefix.runs, KVSegment(means)), prefix.position + max(lengths))


METHODS = {
    # The default: the mean of CASO over the n rotations of the chunks.
    "picaso-r": Method(with_relevance(picaso_r), differs_in=None),
    # The mean of CASO over all n! orders.
    "picaso-s": Method(with_relevance(picaso_s)),
    # As if the chunks were read in order, so each fades by the decays of those after it.
    "caso": Method(with_relevance(products_after), tails=_last_alone),
    # Document souping: the mean of the states, whatever their decays.
    "soup": Method(_mean),
    # What that paper compares its mean with. The maximum has no weights, so it knows no relevance.
    "sum": Method(with_relevance(lambda a: namespace(a).ones_like(a))),
    "max": Method(pool=_largest),
    # Its control, which fails: keys and values are averaged, as states are.
    "mean-kv": Method(_mean, attend=_mean_kv, differs_in="attended"),
}


def method_named(name: str) -> Method:
    """The baselines read text, and so have no weights and no pool."""
    return Method(differs_in=None) if name in TEXT_METHODS else METHODS[name]


def state_weights(name: str, log_decay: Array, relevance: Array) -> Array:
    """Of a method that has weights."""
    weights = method_named(name).weights
    assert weights
    return weights(log_decay, relevance)


def tail_weights(name: str, relevance: Array) -> Array:
    return method_named(name).tails(relevance)
