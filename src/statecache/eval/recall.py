"""How many of the ten best texts a large store's shortcuts find. A tie with the tenth counts."""

from collections.abc import Sequence

import numpy as np

from statecache.retrieve.embedder import Embedder
from statecache.retrieve.hybrid import CANDIDATES
from statecache.session import Session
from statecache.store.bm25 import Bm25
from statecache.store.indexes import ALL_IDS
from statecache.store.nearest import windows_of
from statecache.store.store import Store

PLACES = 10
LIMIT = PLACES + CANDIDATES  # as a search with that k asks for
TIE = 1e-6
MOST_WORD_QUESTIONS = 50  # an exhaustive search takes seconds


def recall_by_meaning(session: Session, questions: Sequence[str]) -> float:
    assert session.embedder
    store, embedder = session.store, Embedder(session.embedder, session.settings.threads, bulk=True)
    vectors = np.stack([embedder.embed_question(question) for question in questions])
    best, shares = np.empty((0, len(vectors)), np.float32), []
    with store.transaction():
        for page in store.vectors.pages(ALL_IDS):
            windows, ids = windows_of(page, embedder.dimensions)
            by_text = np.maximum.reduceat(windows @ vectors.T, np.unique(ids, return_index=True)[1])
            best = np.sort(np.concatenate([best, by_text]), axis=0)[-PLACES:]
        for vector, exact in zip(vectors, best.T, strict=True):
            found = store.nearest.cosines(vector, store.nearest.best(vector, LIMIT, None)[:PLACES])
            shares.append(_share([*found.values()], exact.tolist()))
    return float(np.mean(shares))


def recall_by_words(store: Store, questions: Sequence[str]) -> float:
    shares = []
    for question in questions[:MOST_WORD_QUESTIONS]:
        with store.transaction():
            bm25 = Bm25(store.catalog, question)
            if found := bm25.best(LIMIT, None):
                exact = bm25.exhaustive(LIMIT, None)
                scores = [exact.get(id, 0) for id in found][:PLACES]
                shares.append(_share(scores, [*exact.values()][:PLACES]))
    return float(np.mean(shares or 1))  # where nothing matches, nothing is missed


def _share(found: Sequence[float], best: Sequence[float]) -> float:
    """Both are exact scores."""
    return sum(score >= min(best) - TIE for score in found) / len(best)
