"""PICASO-S: the mean of CASO over all n! orders of the chunks."""

import numpy as np

from statecache.compose.methods import Method
from statecache.compose.weights import (
    Array,
    namespace,
    products_after,
    products_before,
    with_relevance,
)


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


METHOD = Method(with_relevance(picaso_s))
