"""`gc`: give back all the space that nothing needs. It loads no model."""

from pathlib import Path

import msgspec

from statecache.pipeline.budget import Budget
from statecache.pipeline.upkeep import scrub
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
        scrub(store, budget, reporter)
        _, after = store.disk_bytes()
    return Collected(max(before - after, 0), after, not budget.ran_out)
