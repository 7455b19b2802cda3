"""The model work of `encode`: the vectors and states that the catalog's texts still lack."""

import shutil
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice

from statecache.codec.packing import pack
from statecache.errors import StatecacheError
from statecache.pipeline.budget import Budget
from statecache.pipeline.reader import stored_calibration
from statecache.pipeline.setup import Setup
from statecache.pipeline.workers import Page, Workers
from statecache.progress import Reporter, human_bytes
from statecache.store.needs import Pending
from statecache.store.shard_files import write_shard
from statecache.store.shard_writer import ShardWriter
from statecache.store.shards import PREFIX_KEY
from statecache.store.store import Store

PAGE_TEXTS = 64
STRETCH_PAGES = 512


def write_vectors(
    setup: Setup, workers: Workers, missing: int, budget: Budget, reporter: Reporter
) -> Iterator[None]:
    """Pauses after each stretch, when every text so far has its vectors and can be indexed."""
    assert setup.embedder
    vectors, embed = setup.store.vectors, workers.embedding(setup.embedder, setup.chosen.threads)

    def all_pages() -> Iterator[Page]:
        last_id = 0
        while page := vectors.missing(last_id, PAGE_TEXTS):
            yield page
            last_id = page[-1][0]

    pages = budget.allow(all_pages())
    with reporter.task("embedding", missing, "chunks") as advance:
        for first in pages:
            for windows in embed(chain([first], islice(pages, STRETCH_PAGES - 1))):
                dimensions = next(iter(windows.values())).shape[1]
                vectors.commit({id: it.tobytes() for id, it in windows.items()}, dimensions)
                advance(len(windows))
            yield


def write_states(
    setup: Setup, workers: Workers, pending: Pending, budget: Budget, reporter: Reporter
) -> tuple[int, int, float]:
    """Returns how many were made, from how many tokens, and in how many seconds, loading aside."""
    store, reader, about = setup.store, setup.reader, setup.store.about_states()
    with store.transaction():
        _require_space(store, pending.bytes(store.state_size()))
        reader.calibration = stored_calibration(store)
        store.shards.expect_prefix(bool(reader.prompts.prefix))
        lacks_prefix = store.shards.lacks_prefix()
    if lacks_prefix:  # exact, as every composition subtracts it
        exact = {PREFIX_KEY: pack(reader.read_prefix(), "fp32")}
        store.shards.commit(write_shard(store.shards.folder, exact, about), {})

    read, started = workers.reading(reader), time.perf_counter()
    states = tokens = 0
    with (
        reporter.task("encoding", pending.tokens, "tokens") as advance,
        closing(ShardWriter(store.shards, about)) as writer,
    ):
        for made in read(map(store.shards.keyed_text, budget.allow(pending.text_ids))):
            writer.add(made.key, made.packed, made.summary)
            states, tokens = states + 1, tokens + made.tokens
            advance(made.tokens)
    return states, tokens, time.perf_counter() - started


def _require_space(store: Store, needed_bytes: int) -> None:
    if needed_bytes > (free := shutil.disk_usage(store.folder).free):
        raise StatecacheError(
            f"the states need {human_bytes(needed_bytes)}, but {store.folder} has "
            f"{human_bytes(free)} free: make room, or lower --max-state-size. Until then a query "
            "encodes the chunks that it needs"
        )
