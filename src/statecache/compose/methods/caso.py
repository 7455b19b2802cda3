"""CASO: as if the chunks were read in order, so each fades by the decays of those after it."""

from statecache.compose.methods import Method
from statecache.compose.weights import Array, namespace, products_after, with_relevance


def last_alone(relevance: Array) -> Array:
    return products_after(namespace(relevance).zeros_like(relevance))


METHOD = Method(with_relevance(products_after), tails=last_alone)
