"""`search`: retrieval alone, which is also the first step of `query`."""

from typing import Any

import msgspec

from statecache.config import Settings
from statecache.errors import UsageError
from statecache.model.state import Floats
from statecache.pipeline.setup import Setup
from statecache.progress import Reporter, counted
from statecache.retrieve.embedder import Embedder
from statecache.retrieve.hybrid import Hit, best_chunks

MAX_QUESTION_CHARS = 8000
WEAK_COSINE = 0.2


class Source(msgspec.Struct):
    id: str
    root: str
    path: str
    line: int
    page: int | None
    metadata: dict[str, Any] | None
    score: float | None
    text: str
    cached: bool
    stale: bool


class Found(msgspec.Struct):
    question: str
    sources: list[Source]


def check_question(question: str) -> None:
    if not question.strip():
        raise UsageError("the question is empty: ask something")
    if len(question) > MAX_QUESTION_CHARS:
        raise UsageError(
            f"the question has {len(question):,} characters, and the limit is "
            f"{MAX_QUESTION_CHARS:,}: put long text in a file and encode it"
        )
    if question.encode(errors="replace").decode() != question:
        raise UsageError("the question is not valid UTF-8: check the terminal's encoding")


def describe(hit: Hit) -> Source:
    chunk, origin = hit.chunk, hit.chunk.origin
    return Source(
        id=chunk.id,
        root=origin.root,
        path=origin.path,
        line=chunk.line,
        page=None,
        metadata=chunk.metadata,
        score=hit.score,
        text=chunk.text,
        cached=chunk.cached,
        stale=origin.is_stale(),
    )


class Searcher:
    def __init__(self, setup: Setup, settings: Settings, reporter: Reporter) -> None:
        self._store, self._settings, self._reporter = setup.store, settings, reporter
        self._embedder = None
        if settings.retriever != "bm25" and setup.embedder:
            self._embedder = Embedder(setup.embedder, settings.threads, bulk=False)
            with self._store.transaction():
                self._store.vectors.load_indexes()
                missing = self._store.vectors.count_missing()
            if missing:
                reporter.warn(
                    f"{counted(missing, 'chunk')} can be found only by words so far: "
                    "let `statecache encode` finish"
                )
        elif settings.retriever == "dense":
            raise UsageError("this store was encoded without an embedder: use --retriever bm25")

    def search(self, question: str) -> Found:
        check_question(question)
        vector = self.embed(question)
        with self._store.transaction():
            hits = self.hits(question, vector)
        return Found(question, [describe(hit) for hit in hits])

    def embed(self, question: str) -> Floats | None:
        return self._embedder.embed(question).mean(0) if self._embedder else None

    def hits(self, question: str, vector: Floats | None) -> list[Hit]:
        """Best first. Call it inside a transaction."""
        settings = self._settings
        words = None if settings.retriever == "dense" else question
        hits = best_chunks(self._store, words, vector, settings.k, settings.path)
        cosines = [hit.cosine for hit in hits if hit.cosine is not None]
        if not hits:
            self._reporter.warn(self._why_no_hits())
        elif cosines and max(cosines) < WEAK_COSINE:
            self._reporter.warn("nothing in the store is close to the question in meaning")
        return hits

    def _why_no_hits(self) -> str:
        glob = self._settings.path
        if glob is not None and not self._store.chunks.text_ids_under(glob):
            return f"no document matches --path {glob}: paths are relative to the encoded folder"
        return "no chunk matches the question: try other words, or encode more text"
