"""Garbage collection: reclaiming the space of unused states and vectors, and erasing them."""

from collections.abc import Iterable

from statecache.ingest.budget import Budget
from statecache.progress import Reporter, counted
from statecache.store.shards import Pending
from statecache.store.store import Store

MAX_DEAD_SHARE = 1 / 3


def drop_unwanted(store: Store) -> None:
    store.documents.settle_texts()
    store.needs.keep_newest(store.state_limit(), store.state_size())
    store.shards.unlist_empty()


def scrub(store: Store, budget: Budget, reporter: Reporter) -> None:
    """Erase removed text, with its states and vectors, from which its words can be recovered."""
    with store.transaction():
        drop_unwanted(store)
    store.tidy()
    compact_shards(store, budget, reporter)
    write_indexes(store, budget, purge=True)
    store.tidy()
    if not budget.is_spent():
        budget.note_work()
        store.scrub_catalog()


def make_room(store: Store, pending: Pending, budget: Budget, reporter: Reporter) -> Pending:
    """Compact if need be. Returns the pending states, including any found to be damaged."""
    with store.transaction():
        live, dead = store.shards.usage()
        total = live + dead + pending.bytes(store.state_size())
        is_crowded = dead >= MAX_DEAD_SHARE * total or total > store.state_limit()
    if not (dead and is_crowded):
        return pending
    compact_shards(store, budget, reporter)
    with store.transaction():
        return store.needs.pending()


def write_indexes(store: Store, budget: Budget, *, purge: bool = False) -> None:
    for span in budget.allow(store.indexes.due(purge=purge)):
        store.indexes.write(span)


def compact_shards(store: Store, budget: Budget, reporter: Reporter) -> None:
    from statecache.store.shard_writer import wasteful_groups

    with store.transaction():
        groups = list(wasteful_groups(store.shards.usage_by_shard()))
    merge_shards(store, budget.allow(groups), len(groups), reporter)


def merge_shards(store: Store, groups: Iterable[list[str]], count: int, reporter: Reporter) -> None:
    from statecache.store.shard_writer import merge

    with reporter.task("compacting", count, "shards") as advance:
        for names in groups:
            if lost := merge(store, names):
                reporter.warn(f"dropped {counted(lost, 'damaged state')}, to be encoded again")
            advance(1)


def release_free_pages(store: Store) -> None:
    if store.catalog.free_share() >= MAX_DEAD_SHARE:
        store.catalog.release_free_pages()
