"""`search`: retrieval alone, which is also the first step of `query`."""

from collections.abc import Collection, Sequence

from msgspec.structs import asdict

from statecache.answer import Found, MatchedSource, Source
from statecache.errors import UsageError
from statecache.progress import Reporter, counted
from statecache.query.matches import find_matches
from statecache.query.wording import stems_of
from statecache.retrieve.hybrid import Hit, best_chunks
from statecache.session import Session
from statecache.settings import NO_RERANKER, Settings
from statecache.store.bm25 import Bm25
from statecache.store.store import Store

WEAK_COSINE = 0.2
MAX_EXCLUDES, MAX_EXCLUDE_CHARS = 100, 4000


def describe(hit: Hit) -> Source:
    chunk, origin = hit.chunk, hit.chunk.origin
    return Source(
        id=chunk.id,
        root=origin.root,
        path=origin.path,
        line=chunk.line,
        page=chunk.page,
        heading=chunk.heading,
        metadata=chunk.metadata,
        score=hit.score,
        text=chunk.text,
        cached=chunk.cached,
        stale=origin.is_stale(),
    )


class Searcher:
    def __init__(
        self, session: Session, settings: Settings, reporter: Reporter, *, many: bool = False
    ) -> None:
        """`many` trades a slower start for quicker searches."""
        _check_excludes(session.store, settings.exclude, reporter)
        self._store, self._settings, self._reporter = session.store, settings, reporter
        self._embedder = self._reranker = None
        if settings.retriever != "bm25" and session.embedder:
            self._embedder = session.load_embedder(session.embedder, settings.threads, many)
            if self._embedder.is_outdated:
                reporter.warn(
                    "this store's vectors were made without their embedder's own settings: "
                    "`statecache encode` makes them again"
                )
            with self._store.transaction():
                self._store.nearest.map_indexes()
                missing = self._store.vectors.count_missing()
            if missing:
                reporter.warn(
                    f"{counted(missing, 'chunk')} can be found only by words so far: "
                    "let `statecache encode` finish"
                )
        elif settings.retriever == "dense":
            raise UsageError("this store was encoded without an embedder: use --retriever bm25")
        if settings.reranker != NO_RERANKER:
            self._reranker = session.load_reranker(settings.reranker, settings.threads)

    def search(self, question: str) -> Found:
        hits = self.hits(question, self._settings.k)
        with self._store.transaction():
            bm25 = Bm25(self._store.catalog, question)
            marks = list(find_matches(bm25, [hit.chunk.text for hit in hits]))
        sources = (
            MatchedSource(**asdict(describe(hit)), matches=matches, excerpt=excerpt)
            for hit, (matches, excerpt) in zip(hits, marks, strict=True)
        )
        return Found(question, list(sources))

    def hits(
        self, question: str, k: int, among: Collection[int] | None = None, *, quiet: bool = False
    ) -> list[Hit]:
        """Best first. With `among`, exactly those texts are ranked, however badly they match.

        Unless `quiet`, it warns if nothing matches well.
        """
        settings = self._settings
        path, exclude = settings.path, settings.exclude
        words = None if settings.retriever == "dense" else question
        vector = self._embedder.embed_question(question) if self._embedder else None
        wanted = max(k, settings.candidates) if self._reranker else k
        with self._store.transaction():
            subset = (
                self._store.globs.subset(path, exclude) if path is not None or exclude else None
            )
            hits = best_chunks(self._store, words, vector, wanted, subset, among)
        if not (hits or quiet):
            self.warn_of_no_hits()
        if not quiet and _are_far(hits, question):
            self._reporter.warn("nothing in the store is close to the question in meaning")
        return self._reranker.rerank(question, hits)[:k] if self._reranker else hits

    def warn_of_no_hits(self) -> None:
        with self._store.transaction():
            why = why_no_documents(self._store, self._settings)
        unmatched = "no chunk matches the question: try other words, or encode more text"
        self._reporter.warn(why or unmatched)


def _are_far(hits: Sequence[Hit], question: str) -> bool:
    """A chunk that has all of the question's words is close, whatever its vector says."""
    cosines = [hit.cosine for hit in hits if hit.cosine is not None]
    if not cosines or max(cosines) >= WEAK_COSINE:
        return False
    asked = stems_of(question)
    return not (asked and asked <= stems_of(hits[0].chunk.full_text))


def why_no_documents(store: Store, settings: Settings) -> str | None:
    """If `path` and `exclude` leave none. Call it inside a transaction."""
    path, globs = settings.path, store.globs
    if path is not None and not len(globs.subset(path).texts):
        return f"no document matches --path {path}: {globs.why_unmatched(path)}"
    if settings.exclude and not len(globs.subset(path, settings.exclude).texts):
        return "--exclude leaves no document to search: exclude less"
    return None


def _check_excludes(store: Store, exclude: Sequence[str], reporter: Reporter) -> None:
    """Here, as in `encode` they have no limit, and may be for files that are yet to come."""
    if len(exclude) > MAX_EXCLUDES or sum(map(len, exclude)) > MAX_EXCLUDE_CHARS:
        raise UsageError(
            f"--exclude takes at most {MAX_EXCLUDES} globs, of {MAX_EXCLUDE_CHARS:,} characters in "
            "all: name folders, or use wildcards"
        )
    for glob in filter(None, exclude):
        with store.transaction():
            if not store.globs.files(glob, excluding=True):
                why = store.globs.why_unmatched(glob)
                reporter.warn(f"--exclude {glob} matches no document: {why}")
