"""What the methods' weights are made of (PICASO, arXiv 2502.17605).

Chunks lie along the first axis, the most relevant last. Everything here goes through the array
API, so training differentiates the very functions that `query` runs. No form divides by a decay,
which on a fast head is exactly 0.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

Array = Any  # numpy or torch

# From log decays, (chunks, ..., layers, heads), and from relevance that sums to 1, (chunks, ...),
# to w in S = P + Σ w_k·(F_k - P), shaped like the first.
Weigh = Callable[[Array, Array], Array]


def with_relevance(from_decays: Callable[[Array], Array]) -> Weigh:
    """A chunk that is less relevant than the best both writes less and erases less.

    Equal relevance gives the paper's weights, and one-hot relevance that chunk's own state.
    """

    def weigh(log_decay: Array, relevance: Array) -> Array:
        xp, relevance = namespace(log_decay), relevance[..., None, None]
        presence = relevance / xp.max(relevance, axis=0)
        return presence * from_decays(1 - presence * (1 - xp.exp(log_decay)))

    return weigh


def products_before(a: Array) -> Array:
    return namespace(a).cumulative_prod(a, axis=0, include_initial=True)[:-1]


def products_after(a: Array) -> Array:
    xp = namespace(a)
    return xp.flip(products_before(xp.flip(a, axis=0)), axis=0)


def namespace(array: Array) -> Any:
    if isinstance(array, np.ndarray):
        return np  # it follows the standard by itself, and importing the wrapper would slow a query
    from array_api_compat import array_namespace

    return array_namespace(array)
