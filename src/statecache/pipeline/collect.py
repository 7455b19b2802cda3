"""`gc`: give back all the space that nothing needs. It loads no model."""

from pathlib import Path

import msgspec

from statecache.pipeline.budget import Budget
from statecache.pipeline.upkeep import compact_shards, drop_unwanted, write_indexes
from statecache.progress import Reporter
from statecache.store.location import require_store
from statecache.store.store import Store


class Collected(msgspec.Struct):
    freed_bytes: int
    total_bytes: int
    finished: bool  # False if the time ran out


def collect(folder: Path, budget: Budget, reporter: Reporter, wait_s: float = 0) -> Collected:
    require_store(folder)
    with Store.writing(folder, reporter.warn, wait_s) as store:
        _, before = store.disk_bytes()
        with store.transaction():
            drop_unwanted(store)
        store.tidy()
        compact_shards(store, budget, reporter)
        write_indexes(store, budget, purge=True)
        store.tidy()
        with store.transaction():
            store.words.compact()
            store.catalog.release_free_pages()
        _, after = store.disk_bytes()
    return Collected(max(before - after, 0), after, not budget.ran_out)
