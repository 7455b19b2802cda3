"""The embedder and the reranker that are in use, each loaded once."""

from functools import lru_cache

from statecache.retrieve.embedder import Embedder
from statecache.retrieve.reranker import Reranker
from statecache.store.makeup import Pinned


class Encoders:
    def __init__(self) -> None:
        self.embedder, self.reranker = lru_cache(1)(_embedder), lru_cache(1)(Reranker)


def _embedder(pinned: Pinned, threads: int, bulk: bool) -> Embedder:
    return Embedder(pinned, threads, bulk=bulk)
