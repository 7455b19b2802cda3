"""Document souping (arXiv 2505.24033): the mean of the states, whatever their decays."""

from statecache.compose.methods import Method
from statecache.compose.weights import Array, namespace


def soup(log_decay: Array, relevance: Array) -> Array:
    return relevance[..., None, None] * namespace(log_decay).ones_like(log_decay)


METHOD = Method(soup)
