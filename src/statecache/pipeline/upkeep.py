"""From the catalog's texts to all that is derived from them, and the space that is left over."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from statecache.errors import DamagedStoreError
from statecache.pipeline.budget import Budget
from statecache.pipeline.setup import Setup
from statecache.progress import Reporter, counted, human_bytes
from statecache.store.needs import Pending
from statecache.store.store import Store

if TYPE_CHECKING:
    from statecache.pipeline.workers import Workers

MOST_DEAD_SHARE = 1 / 3


class Work(NamedTuple):
    states: int = 0
    tokens: int = 0
    seconds: float = 0.0  # of forward passes, codec and shard writes


def plan(setup: Setup, reporter: Reporter) -> Pending | None:
    """Settle in the catalog alone which states are wanted. None if there is nothing to do."""
    store = setup.store
    with store.transaction():
        for file in store.inventory.listed():
            if fault := file.fault(store.folder, deep=False):
                if not file.is_derived:
                    raise DamagedStoreError(
                        f"{store.folder / file.path} {fault}: run `statecache repair`"
                    )
                reporter.warn(f"{store.folder / file.path} {fault}, so it is made again")
                store.inventory.unlist(file)
                store.set_settled(False)
        if store.is_settled():
            return None
        if store.catalog.fact("has_old_keys"):
            store.documents.rekey(setup.reader.measure)
            store.catalog.set_fact("has_old_keys", False)
        drop_unwanted(store)
        return store.needs.pending()


def announce(store: Store, pending: Pending, reporter: Reporter) -> None:
    with store.transaction():
        capped, limit = store.needs.counts().capped, store.state_limit()
        size = human_bytes(pending.bytes(store.state_size()))
        bound, calibrated = "at most " * store.is_uncalibrated(), store.calibrations.current()
        could_shrink = calibrated and not calibrated.digest and store.calibrations.could_improve()
    if capped and limit:
        reporter.note(
            f"the limit of {human_bytes(limit)} leaves {bound}{counted(capped, 'older chunk')} "
            "without a state: a query reads those as text, unless you raise --max-state-size"
        )
    if count := len(pending.text_ids):
        reporter.note(f"the states of {counted(count, 'chunk')} will take {bound}{size}")
        if could_shrink:
            reporter.note("there is now enough text to calibrate on: --rebuild shrinks the states")


def drop_unwanted(store: Store) -> None:
    store.documents.settle_texts()
    store.needs.keep_newest(store.state_limit(), store.state_size())
    store.shards.unlist_empty()


def catch_up(
    setup: Setup, budget: Budget, reporter: Reporter, workers: "Workers | None" = None
) -> Work:
    """Vectors come before states, as a query can make a state for itself."""
    store = setup.store
    with store.transaction():
        must_scrub = store.must_scrub()
    if must_scrub and not budget.is_spent():
        scrub(store, budget, reporter)
    pending = plan(setup, reporter)
    store.tidy()
    if pending is None:
        return Work()

    pending = _make_room(store, pending, budget, reporter)
    with store.transaction():
        vectors = store.vectors.count_missing() if setup.makeup.embedder else 0
        will_calibrate = store.is_uncalibrated() and store.shards.count_keys()
    if not will_calibrate:
        announce(store, pending, reporter)
    if vectors and not budget.is_spent():
        from statecache.pipeline.fill import write_vectors  # a removal alone needs no model

        for _ in write_vectors(setup, workers or _here(), vectors, budget, reporter):
            write_indexes(store, budget)
            store.tidy()
    write_indexes(store, budget)
    if will_calibrate and not budget.is_spent():
        from statecache.pipeline.calibrate import calibrate

        if calibrate(setup, reporter) == "corpus":
            budget.note_work()
        with store.transaction():
            drop_unwanted(store)  # the limit has room for more of the smaller states
            pending = store.needs.pending()
        announce(store, pending, reporter)

    with store.transaction():
        lacks_prefix = store.shards.lacks_prefix()
    work = Work()
    if (pending.text_ids or lacks_prefix) and not budget.is_spent():
        from statecache.pipeline.fill import write_states

        work = Work(*write_states(setup, workers or _here(), pending, budget, reporter))
    with store.transaction():
        if store.catalog.free_share() >= MOST_DEAD_SHARE:
            store.catalog.release_free_pages()
        store.set_settled(not budget.ran_out)
    store.tidy()
    return work


def scrub(store: Store, budget: Budget, reporter: Reporter) -> None:
    """Leave no trace of removed text: its words can be told from its state and its vector too."""
    with store.transaction():
        drop_unwanted(store)
    store.tidy()
    compact_shards(store, budget, reporter)
    write_indexes(store, budget, purge=True)
    store.tidy()
    if not budget.is_spent():
        budget.note_work()
        store.scrub_catalog()


def _here() -> "Workers":
    from statecache.pipeline.workers import ThisProcess

    return ThisProcess()


def _make_room(store: Store, pending: Pending, budget: Budget, reporter: Reporter) -> Pending:
    """Returns what is pending then, with any states that turned out to be damaged."""
    with store.transaction():
        live, dead = store.shards.usage()
        total = live + dead + pending.bytes(store.state_size())
        is_crowded = dead >= MOST_DEAD_SHARE * total or total > store.state_limit()
    if not (dead and is_crowded):
        return pending
    compact_shards(store, budget, reporter)
    with store.transaction():
        return store.needs.pending()


def write_indexes(store: Store, budget: Budget, *, purge: bool = False) -> None:
    for span in budget.allow(store.indexes.due(purge=purge)):
        store.indexes.write(span)


def compact_shards(store: Store, budget: Budget, reporter: Reporter) -> None:
    from statecache.store.compaction import wasteful_groups

    with store.transaction():
        groups = list(wasteful_groups(store.shards.usage_by_shard()))
    merge_shards(store, budget.allow(groups), len(groups), reporter)


def merge_shards(store: Store, groups: Iterable[list[str]], count: int, reporter: Reporter) -> None:
    from statecache.store.compaction import merge

    with reporter.task("compacting", count, "shards") as advance:
        for names in groups:
            if lost := merge(store, names):
                reporter.warn(f"dropped {counted(lost, 'damaged state')}, to be encoded again")
            advance(1)
