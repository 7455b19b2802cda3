"""`encode`: text first, then vectors, then states, so that `query` works early and after Ctrl-C."""

import shlex
import shutil
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from statecache.codec.packing import Packed, pack
from statecache.config import BUILTIN, Choices
from statecache.corpus.walk import absolute, is_covered, root_of
from statecache.engine.choose import plan_engine
from statecache.errors import InputError, StatecacheError
from statecache.model.folder import BUILTIN_FOLDER
from statecache.model.state import zero_state
from statecache.pipeline.reader import Reader
from statecache.pipeline.setup import Setup, new_makeup
from statecache.pipeline.sync import DocumentCounts, Failure, Sync, require_text
from statecache.progress import Reporter, counted, human_bytes
from statecache.retrieve.embedder import Embedder
from statecache.store.catalog import COMMIT_EVERY_S
from statecache.store.shards import PREFIX_KEY, size_of
from statecache.store.store import Store, has_store, require_store

PAGE_TEXTS = 64
SHARD_BYTES = 64 * 2**20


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


def encode(folder: Path, paths: Sequence[Path], choices: Choices, reporter: Reporter) -> Encoded:
    """Add `paths` to the store's sources, then bring it up to date with all of them."""
    # Whatever can be refused is refused before the store is made or changed.
    sources = [absolute(path) for path in paths]
    plan_engine(choices.resolve())
    is_new = not has_store(folder)
    if not sources:
        require_store(folder)
    if adds_sources := is_new or not _are_sources(folder, sources, reporter):
        require_text(sources, folder.resolve())
    makeup = new_makeup(choices) if is_new else None

    with Store.writing(folder, reporter.warn) as store:
        if not store.catalog.format:
            makeup = makeup or new_makeup(choices)
            store.create(makeup, BUILTIN_FOLDER if makeup.model.name == BUILTIN else None)
        setup = Setup(store, choices)
        setup.check_and_remember(will_read=adds_sources)
        _add_sources(store, sources, reporter)

        sync = Sync(setup, reporter)
        sync.run()
        store.shards.tidy()
        with store.transaction():
            states, tokens = store.shards.count_pending()
        needed_bytes = states * _state_bytes(setup.reader) if states else 0
        if states:
            size = human_bytes(needed_bytes)
            reporter.note(f"the states of {counted(states, 'chunk')} will take {size}")
        _embed(setup, reporter)
        _require_space(store.folder, needed_bytes)
        seconds = write_states(store, setup.reader, tokens, reporter) if states else 0.0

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


def write_states(store: Store, reader: Reader, tokens: int, reporter: Reporter) -> float:
    """Make and commit every pending state. Returns the seconds taken, loading aside."""
    about = {"model": reader.model.digest, "codec": reader.settings.codec}
    _ = reader.engine
    started = committed = time.perf_counter()
    prefix = reader.read_prefix()
    with store.transaction():
        lacks_prefix = reader.prompts.prefix and not store.shards.holds(PREFIX_KEY)
    if lacks_prefix:  # exact, as every composition subtracts it
        store.shards.commit({PREFIX_KEY: pack(prefix, "fp32")}, about | {"codec": "fp32"})

    shard: dict[str, Packed] = {}
    pending = ((key, reader.prompts.chunk(text)) for key, text in _pending_texts(store))
    with reporter.task("encoding", tokens, "tokens") as advance:
        try:
            for key, chunk, (packed, _) in reader.read_chunks(pending, prefix):
                shard[key] = packed
                advance(len(chunk))
                is_full = (len(shard) + 1) * size_of(packed) > SHARD_BYTES
                if is_full or time.perf_counter() - committed > 2 * COMMIT_EVERY_S:
                    full, shard, committed = shard, {}, time.perf_counter()
                    store.shards.commit(full, about)
        finally:  # after Ctrl-C too
            if shard:
                store.shards.commit(shard, about)
    return time.perf_counter() - started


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


def _embed(setup: Setup, reporter: Reporter) -> None:
    store = setup.store
    if setup.embedder is None:
        return
    with store.transaction():
        missing = store.vectors.count_missing()
    if missing:
        embedder = Embedder(setup.embedder, setup.chosen.threads, bulk=True)
        with reporter.task("embedding", missing, "chunks") as advance:
            last_id = 0
            while page := store.vectors.missing(last_id, PAGE_TEXTS):
                store.vectors.commit({text_id: embedder.embed(text) for text_id, text in page})
                last_id = page[-1][0]
                advance(len(page))
    store.vectors.write_indexes()


def _pending_texts(store: Store) -> Iterator[tuple[str, str]]:
    last_key = ""
    while page := store.shards.pending(last_key, PAGE_TEXTS):
        yield from page
        last_key = page[-1][0]


def _state_bytes(reader: Reader) -> int:
    return size_of(pack(zero_state(reader.model.config), reader.settings.codec))


def _require_space(folder: Path, needed_bytes: int) -> None:
    if needed_bytes > (free := shutil.disk_usage(folder).free):
        raise StatecacheError(
            f"the states need {human_bytes(needed_bytes)}, but {folder} has {human_bytes(free)} "
            "free: make room and run again. Until then a query encodes the chunks that it needs"
        )
