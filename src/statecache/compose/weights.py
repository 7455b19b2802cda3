"""How much each chunk's state counts, per layer and head (PICASO, arXiv 2502.17605).

Chunks lie along the first axis, the most relevant last. Everything here goes through the array
API, so training differentiates the very functions that `query` runs. No form divides by a decay,
which on a fast head is exactly 0.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

Array = Any  # numpy or torch


def caso(a: Array) -> Array:
    """As if the chunks were read in order: each fades by the decays of those after it."""
    xp = _namespace(a)
    return xp.flip(_products_before(xp.flip(a, axis=0)), axis=0)


def picaso_r(a: Array) -> Array:
    """The mean of `caso` over the n rotations: n·w_k = 1 + a_(k+1)·(1 + a_(k+2)·(…))."""
    xp, n = _namespace(a), a.shape[0]
    total = xp.ones_like(a)
    for distance in range(n - 1, 0, -1):
        total = 1 + xp.roll(a, -distance, axis=0) * total
    return total / n


def picaso_s(a: Array) -> Array:
    """The mean of `caso` over all n! orders, which is ∫₀¹ Π_(j≠k) (1 - t + t·a_j) dt.

    The integrand is a polynomial of degree n - 1, so ⌈n/2⌉ Gauss-Legendre nodes are exact.
    """
    nodes, node_weights = np.polynomial.legendre.leggauss((a.shape[0] + 1) // 2)
    total = _namespace(a).zeros_like(a)
    for t, share in zip(((nodes + 1) / 2).tolist(), (node_weights / 2).tolist(), strict=True):
        factors = 1 - t + t * a
        total = total + share * _products_before(factors) * caso(factors)
    return total


def plain_sum(a: Array) -> Array:
    return _namespace(a).ones_like(a)


WEIGHTS_FROM_DECAYS: dict[str, Callable[[Array], Array]] = {
    "picaso-r": picaso_r,
    "picaso-s": picaso_s,
    "caso": caso,
    "sum": plain_sum,
}


def state_weights(method: str, log_decay: Array, relevance: Array) -> Array:
    """w in S = P + Σ w_k·(F_k - P), shaped like `log_decay`, (chunks, ..., layers, heads).

    `relevance`, (chunks, ...), sums to 1. A chunk that is less relevant than the best both writes
    less and erases less; equal relevance gives the paper's weights, and one-hot relevance that
    chunk's own state.
    """
    xp = _namespace(log_decay)
    relevance = relevance[..., None, None]
    if method == "soup":
        return relevance * xp.ones_like(log_decay)
    presence = relevance / xp.max(relevance, axis=0)
    softened = 1 - presence * (1 - xp.exp(log_decay))
    return presence * WEIGHTS_FROM_DECAYS[method](softened)


def tail_weights(method: str, relevance: Array) -> Array:
    """The same for the conv tails: a mean, except that reading in order leaves the last chunk's."""
    return caso(_namespace(relevance).zeros_like(relevance)) if method == "caso" else relevance


def _products_before(a: Array) -> Array:
    return _namespace(a).cumulative_prod(a, axis=0, include_initial=True)[:-1]


def _namespace(array: Array) -> Any:
    if isinstance(array, np.ndarray):
        return np  # it follows the standard by itself, and importing the wrapper would slow a query
    from array_api_compat import array_namespace

    return array_namespace(array)
