"""The model work of `encode`: the vectors and states that the catalog's texts still lack."""

import shutil
import time
from collections.abc import Iterator
from contextlib import closing

from statecache.codec.packing import pack
from statecache.errors import StatecacheError
from statecache.model.state import zero_state
from statecache.pipeline.setup import Setup
from statecache.progress import Reporter, human_bytes
from statecache.retrieve.embedder import Embedder
from statecache.store.shard_files import size_of, write_shard
from statecache.store.shard_writer import ShardWriter
from statecache.store.shards import PREFIX_KEY
from statecache.store.store import Store

PAGE_TEXTS = 64


def write_vectors(setup: Setup, missing: int, reporter: Reporter) -> None:
    assert setup.embedder
    vectors = setup.store.vectors
    embedder = Embedder(setup.embedder, setup.chosen.threads, bulk=True)
    with reporter.task("embedding", missing, "chunks") as advance:
        last_id = 0
        while page := vectors.missing(last_id, PAGE_TEXTS):
            windows = {text_id: embedder.embed(text).tobytes() for text_id, text in page}
            vectors.commit(windows, embedder.dimensions)
            last_id = page[-1][0]
            advance(len(page))


def state_bytes(setup: Setup) -> int:
    reader = setup.reader
    return size_of(pack(zero_state(reader.model.config), reader.settings.codec))


def write_states(setup: Setup, needed_bytes: int, tokens: int, reporter: Reporter) -> float:
    """Make and commit every pending state. Returns the seconds taken, loading aside."""
    store, reader = setup.store, setup.reader
    _require_space(store, needed_bytes)
    about = {"model": reader.model.digest, "codec": reader.settings.codec}
    _ = reader.engine
    started = time.perf_counter()
    prefix = reader.read_prefix()
    with store.transaction():
        store.shards.expect_prefix(bool(reader.prompts.prefix))
        lacks_prefix = store.shards.lacks_prefix()
    if lacks_prefix:  # exact, as every composition subtracts it
        exact = {PREFIX_KEY: pack(prefix, "fp32")}
        store.shards.commit(write_shard(store.shards.folder, exact, about | {"codec": "fp32"}), {})

    pending = ((key, reader.prompts.chunk(text)) for key, text in _pending_texts(store))
    with (
        reporter.task("encoding", tokens, "tokens") as advance,
        closing(ShardWriter(store.shards, about)) as writer,
    ):
        for key, chunk, (packed, summary) in reader.read_chunks(pending, prefix):
            writer.add(key, packed, summary.tobytes())
            advance(len(chunk))
    return time.perf_counter() - started


def _pending_texts(store: Store) -> Iterator[tuple[str, str]]:
    last_key = ""
    while page := store.shards.pending(last_key, PAGE_TEXTS):
        yield from page
        last_key = page[-1][0]


def _require_space(store: Store, needed_bytes: int) -> None:
    if needed_bytes > (free := shutil.disk_usage(store.folder).free):
        raise StatecacheError(
            f"the states need {human_bytes(needed_bytes)}, but {store.folder} has "
            f"{human_bytes(free)} free: make room and run again. Until then a query encodes the "
            "chunks that it needs"
        )
