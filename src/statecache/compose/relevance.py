"""How relevant each chunk is taken to be. Irrelevant states dilute the one that matters.

The learned kinds are those of weighted state souping (Tong et al., 2026). Chunks lie along the
first axis, and the array API lets training differentiate the very functions that `query` runs.
"""

from statecache.arrays import Array, namespace
from statecache.model.weigher import Router

MIN_LOG_RELEVANCE = -40.0  # so that any subset can still be scaled to sum to 1


def from_logits(logits: Array) -> Array:
    """The softmax over the chunks, (chunks, ...)."""
    xp = namespace(logits)
    shares = xp.exp(xp.clip(logits - xp.max(logits, axis=0), min=MIN_LOG_RELEVANCE))
    return shares / xp.sum(shares, axis=0)


def static_logits(static: Array, chunk_summaries: Array) -> Array:
    """From summaries (chunks, ..., d_model) to (chunks, ...), whatever the question."""
    return unit(chunk_summaries) @ static


def router_logits(router: Router[Array], chunk_summaries: Array, question_summary: Array) -> Array:
    """gamma · cos(W_k·h(chunk), W_q·h(question)), (chunks, ...).

    The summaries are (chunks, ..., d_model) and (..., d_model).
    """
    keys = unit(chunk_summaries @ router.chunk.T)
    query = unit(question_summary @ router.question.T)
    return router.gamma * namespace(keys).sum(keys * query, axis=-1)


def unit(vectors: Array) -> Array:
    xp = namespace(vectors)
    return vectors / xp.sqrt(xp.sum(vectors * vectors, axis=-1, keepdims=True) + 1e-12)
