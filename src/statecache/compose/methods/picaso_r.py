"""PICASO-R, the default: the mean of CASO over the n rotations of the chunks."""

from statecache.compose.methods import Method
from statecache.compose.weights import Array, namespace, with_relevance


def picaso_r(a: Array) -> Array:
    """n·w_k = 1 + a_(k+1)·(1 + a_(k+2)·(…))."""
    xp, n = namespace(a), a.shape[0]
    total = xp.ones_like(a)
    for distance in range(n - 1, 0, -1):
        total = 1 + xp.roll(a, -distance, axis=0) * total
    return total / n


METHOD = Method(with_relevance(picaso_r), differs_in=None)
