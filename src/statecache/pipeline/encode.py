"""`encode`: text first, then vectors, then states, so that `query` works early and after Ctrl-C."""

import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from statecache.config import Choices
from statecache.corpus.walk import absolute, is_covered, root_of
from statecache.errors import InputError
from statecache.pipeline.setup import Setup
from statecache.pipeline.sync import DocumentCounts, Failure, Sync, require_text
from statecache.progress import Reporter, counted, human_bytes
from statecache.store.store import Makeup, Store, has_store, require_store


class ChunkCounts(msgspec.Struct):
    total: int
    encoded: int
    reused: int
    pending: int


class Encoded(msgspec.Struct):
    documents: DocumentCounts
    chunks: ChunkCounts
    tokens: int
    seconds: float  # of forward passes, codec and shard writes
    failed: list[Failure]


def encode(
    folder: Path,
    paths: Sequence[Path],
    choices: Choices,
    reporter: Reporter,
    *,
    with_states: bool = True,
) -> Encoded:
    """Add `paths` to the store's sources, then bring it up to date with all of them."""
    # Whatever can be refused is refused before the store is made or changed.
    sources = [absolute(path) for path in paths]
    is_new = not has_store(folder)
    if is_new or any(name in choices for name in ("backend", "device", "precision")):
        from statecache.engine.choose import plan_engine

        plan_engine(choices.resolve())
    if not sources:
        require_store(folder)
    if adds_sources := is_new or not _are_sources(folder, sources, reporter):
        require_text(sources, folder.resolve())
    new = _new_store(choices) if is_new else None

    with Store.writing(folder, reporter.warn) as store:
        if not store.catalog.format:
            store.create(*(new or _new_store(choices)))
        setup = Setup(store, choices)
        setup.check_and_remember(will_read=adds_sources)
        _add_sources(store, sources, reporter)

        sync = Sync(setup, reporter)
        sync.run()
        store.shards.tidy()
        states, tokens, seconds = _fill(setup, reporter, with_states)
        with store.transaction():
            store.catalog.set_fact("last_run", datetime.now(UTC).isoformat(timespec="seconds"))
            totals = store.chunks.totals()

    if sync.absent_sources:
        absent = sync.absent_sources[0]
        raise InputError(
            f"the source {absent} is missing or empty, and its documents were kept: bring it back, "
            f"or forget it with `statecache rm {shlex.quote(str(absent))}`"
        )
    reused = totals.chunks - totals.pending - states
    chunks = ChunkCounts(totals.chunks, states, reused, totals.pending)
    return Encoded(sync.counts, chunks, tokens, seconds, sync.failures)


def _new_store(choices: Choices) -> tuple[Makeup, Path | None]:
    from statecache.pipeline.makeup import new_makeup

    return new_makeup(choices)


def _fill(setup: Setup, reporter: Reporter, with_states: bool) -> tuple[int, int, float]:
    """Do the model work. Returns the states made, their tokens, and the seconds that they took."""
    store = setup.store
    with store.transaction():
        states, tokens = store.shards.count_pending() if with_states else (0, 0)
        needs_states = with_states and (states or store.shards.lacks_prefix())
        vectors = store.vectors.count_missing() if setup.makeup.embedder else 0
    if not (needs_states or vectors):  # a run with nothing to do imports nothing heavy
        store.vectors.write_indexes()
        return 0, 0, 0.0

    from statecache.pipeline import fill

    needed_bytes = states * fill.state_bytes(setup) if states else 0
    if states:
        size = human_bytes(needed_bytes)
        reporter.note(f"the states of {counted(states, 'chunk')} will take {size}")
    if vectors:
        fill.write_vectors(setup, vectors, reporter)
    store.vectors.write_indexes()
    seconds = fill.write_states(setup, needed_bytes, tokens, reporter) if needs_states else 0.0
    return states, tokens, seconds


def _are_sources(folder: Path, paths: Sequence[Path], reporter: Reporter) -> bool:
    with Store.reading(folder, reporter.warn) as store, store.transaction():
        return set(paths) <= {source.path for source in store.documents.sources()}


def _add_sources(store: Store, paths: Sequence[Path], reporter: Reporter) -> None:
    with store.transaction():
        known = {source.path for source in store.documents.sources()}
        for path in sorted(set(paths) - known):  # a folder sorts before its contents
            if not is_covered(path, known):
                store.documents.add_source(path, root_of(path))
                known.add(path)
                reporter.note(f"adding {path} to the store {store.folder}")
