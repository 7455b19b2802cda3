"""The model work of `encode`: the vectors and states that the catalog's texts still lack."""

import shutil
import time
from collections.abc import Iterator
from contextlib import closing

from statecache.codec.packing import pack
from statecache.errors import StatecacheError
from statecache.pipeline.budget import Budget
from statecache.pipeline.calibrate import stored_calibration
from statecache.pipeline.setup import Setup
from statecache.progress import Reporter, human_bytes
from statecache.retrieve.embedder import Embedder
from statecache.store.shard_files import write_shard
from statecache.store.shard_writer import ShardWriter
from statecache.store.shards import PREFIX_KEY, Pending
from statecache.store.store import Store

PAGE_TEXTS = 64


def write_vectors(setup: Setup, missing: int, budget: Budget, reporter: Reporter) -> None:
    assert setup.embedder
    vectors = setup.store.vectors
    embedder = Embedder(setup.embedder, setup.chosen.threads, bulk=True)

    def pages() -> Iterator[list[tuple[int, str]]]:
        last_id = 0
        while page := vectors.missing(last_id, PAGE_TEXTS):
            yield page
            last_id = page[-1][0]

    with reporter.task("embedding", missing, "chunks") as advance:
        for page in budget.allow(pages()):
            windows = {text_id: embedder.embed(text).tobytes() for text_id, text in page}
            vectors.commit(windows, embedder.dimensions)
            advance(len(page))


def write_states(
    setup: Setup, pending: Pending, budget: Budget, reporter: Reporter
) -> tuple[int, int, float]:
    """Returns how many were made, from how many tokens, and in how many seconds, loading aside."""
    store, reader, about = setup.store, setup.reader, setup.store.about_states()
    with store.transaction():
        _require_space(store, len(pending.text_ids) * store.state_bytes())
        reader.calibration = stored_calibration(store)
    _ = reader.engine
    started = time.perf_counter()
    prefix = reader.read_prefix()
    with store.transaction():
        store.shards.expect_prefix(bool(reader.prompts.prefix))
        lacks_prefix = store.shards.lacks_prefix()
    if lacks_prefix:  # exact, as every composition subtracts it
        exact = {PREFIX_KEY: pack(prefix, "fp32")}
        store.shards.commit(write_shard(store.shards.folder, exact, about), {})

    texts = map(store.shards.keyed_text, budget.allow(pending.text_ids))
    chunks = ((key, reader.prompts.chunk(text)) for key, text in texts)
    states = tokens = 0
    with (
        reporter.task("encoding", pending.tokens, "tokens") as advance,
        closing(ShardWriter(store.shards, about)) as writer,
    ):
        for key, chunk, (packed, summary) in reader.read_chunks(chunks, prefix):
            writer.add(key, packed, summary.tobytes())
            states, tokens = states + 1, tokens + len(chunk)
            advance(len(chunk))
    return states, tokens, time.perf_counter() - started


def _require_space(store: Store, needed_bytes: int) -> None:
    if needed_bytes > (free := shutil.disk_usage(store.folder).free):
        raise StatecacheError(
            f"the states need {human_bytes(needed_bytes)}, but {store.folder} has "
            f"{human_bytes(free)} free: make room, or lower --max-state-size. Until then a query "
            "encodes the chunks that it needs"
        )
