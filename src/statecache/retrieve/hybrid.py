"""Retrieval by words, by meaning, or by the sum of the two."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, NamedTuple

from statecache.store.chunks import Chunk
from statecache.store.store import Store

if TYPE_CHECKING:
    from statecache.retrieve.encoders import Floats

COSINE_WEIGHT = 20.0  # puts a cosine on BM25's scale; the sum beats fusing the two rankings
CANDIDATES = 40  # that each retriever proposes beyond k


class Hit(NamedTuple):
    chunk: Chunk
    score: float | None = None
    cosine: float | None = None


def best_chunks(
    store: Store,
    words: str | None,
    vector: "Floats | None",
    k: int,
    path_glob: str | None = None,
    among: Collection[int] | None = None,
) -> list[Hit]:
    """The k best for a question's `words`, its `vector` or both. Call it inside a transaction.

    With `among`, the ids of some texts, each of those is a hit, however badly it matches.
    """
    scores = dict.fromkeys(among or (), 0.0)
    if among is None and path_glob is not None:
        among = store.chunks.text_ids_under(path_glob)
    limit = k + CANDIDATES
    bm25 = {} if words is None else store.words.best(words, limit, among)
    cosines = {}
    if vector is not None:
        near = store.nearest.best(vector, limit, among)
        cosines = store.nearest.cosines(vector, {*near, *bm25})
        unscored = set(near) - bm25.keys()
        if words is not None and unscored and len(bm25) == limit:  # else it has every match
            bm25 |= store.words.best(words, limit, unscored)
    scores |= {id: bm25.get(id, 0) + COSINE_WEIGHT * cosines.get(id, 0) for id in bm25 | cosines}

    hits: list[Hit] = []
    for text_id in sorted(scores, key=scores.__getitem__, reverse=True):
        if len(hits) >= k and scores[text_id] != hits[-1].score:
            break
        if chunk := store.chunks.by_text(text_id, path_glob):
            hits.append(Hit(chunk, scores[text_id], cosines.get(text_id)))
    return best_first(hits)[:k]


def best_first(hits: Iterable[Hit]) -> list[Hit]:
    """Ties go by content, so the order in which files were added never changes an answer."""
    return sorted(hits, key=lambda hit: (hit.score, hit.chunk.text_digest), reverse=True)
