"""Hybrid retrieval: BM25, dense vectors, or the sum of their scores."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from statecache.arrays import Floats, Ids
from statecache.corpus.language import without_function_words
from statecache.settings import MULTILINGUAL_EMBEDDER
from statecache.store.bm25 import Bm25, texts_naming
from statecache.store.chunks import Chunk
from statecache.store.globs import Subset
from statecache.store.store import Store

COSINE_WEIGHT = 20.0  # puts a cosine on BM25's scale; the sum beats fusing the two rankings
# An embedder's last bits depend on how it was loaded, and 8-bit activations would amplify them.
COSINE_DECIMALS = 4
CANDIDATES = 40  # that each retriever proposes beyond k
NAME_MARGIN = 1.0  # of the best text that holds an exact name, over all that lack it, at the least


class Hit(NamedTuple):
    chunk: Chunk
    score: float | None = None
    cosine: float | None = None


class Selected(NamedTuple):
    hit: Hit
    relevance: float  # over one question's chunks, these sum to 1


def best_chunks(
    store: Store,
    words: str | None,
    vector: Floats | None,
    k: int,
    subset: Subset | None = None,
    among: Collection[int] | None = None,
) -> list[Hit]:
    """The k best for a question's `words`, its `vector` or both. Call it inside a transaction.

    With `among`, the ids of some texts, each of those is a hit, however badly it matches.
    """
    scores = dict.fromkeys(among or (), 0.0)
    wanted = None
    if among is not None:
        wanted = _as_ids(among)
    elif subset:
        wanted = subset.texts
    embedder = store.config_now().embedder
    if words and embedder and embedder.name == MULTILINGUAL_EMBEDDER:
        # In texts of another language these are rare, so BM25 would take them for telling.
        words = without_function_words(words)
    limit, by_words = k + CANDIDATES, Bm25(store.catalog, words or "")
    bm25 = by_words.best(limit, wanted)
    named = texts_naming(store.catalog, words or "", wanted)
    has_every_match = len(bm25) < limit
    if named and not has_every_match:
        bm25 |= by_words.best(limit, _as_ids(set(named) - bm25.keys()))
    cosines = {}
    if vector is not None:
        near = store.nearest.best(vector, limit, wanted)
        exact = store.nearest.cosines(vector, {*near, *bm25})
        cosines = {id: round(cosine, COSINE_DECIMALS) for id, cosine in exact.items()}
        if not has_every_match:
            bm25 |= by_words.best(limit, _as_ids(set(near) - bm25.keys()))
    # While `encode` is embedding, a text must not lose merely for lacking its vector.
    meaning = dict.fromkeys(bm25, sum(cosines.values()) / (len(cosines) or 1)) | cosines
    scores |= {id: bm25.get(id, 0) + COSINE_WEIGHT * cosine for id, cosine in meaning.items()}
    _boost(scores, scores.keys() & named)

    hits: list[Hit] = []
    for text_id in sorted(scores, key=scores.__getitem__, reverse=True):
        if len(hits) >= k and scores[text_id] != hits[-1].score:
            break
        if chunk := store.chunks.by_text(text_id, subset.files if subset else None):
            hits.append(Hit(chunk, scores[text_id], cosines.get(text_id)))
    return best_first(hits)[:k]


def _boost(scores: dict[int, float], favoured: set[int]) -> None:
    """Raise their scores together, just until the best of them leads."""
    if favoured and (others := scores.keys() - favoured):
        best, rival = (max(scores[id] for id in ids) for ids in (favoured, others))
        scores |= {id: scores[id] + max(0, rival + NAME_MARGIN - best) for id in favoured}


def _as_ids(text_ids: Iterable[int]) -> Ids:
    return np.array(sorted(text_ids), np.int64)


def best_first(hits: Iterable[Hit]) -> list[Hit]:
    """Ties go by content, so the order in which files were added never changes an answer."""
    return sorted(hits, key=lambda hit: (hit.score, hit.chunk.text_digest), reverse=True)
