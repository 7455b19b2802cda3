"""`rm` and `gc`: removing documents, and reclaiming their space. Neither loads a model."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from statecache.corpus.walk import absolute
from statecache.ingest.budget import Budget
from statecache.ingest.compact import scrub
from statecache.maintain.browse import files_under, locate
from statecache.progress import Reporter
from statecache.store.location import require_store
from statecache.store.store import Store


def forget(folder: Path, names: Sequence[Path], reporter: Reporter, wait_s: float = 0) -> int:
    """Returns the number of documents removed."""
    require_store(folder)
    with Store.writing(folder, reporter.warn, wait_s) as store:
        with store.transaction():
            sources, files = store.sources.all(), store.chunks.files()
            paths = {source.path for source in sources}
            places = [absolute(n) if absolute(n) in paths else locate(files, n) for n in names]
            gone = {file.id for place in places for file in files_under(files, place)}
            removed = sum(map(store.documents.remove_file, gone))
            for source in sources:
                if any(map(source.path.is_relative_to, places)):
                    store.sources.remove(source)
                    continue
                for place in places:
                    if place.is_relative_to(source.path):
                        store.sources.forget(source, str(place.relative_to(source.path)))
            for place in places:
                store.sources.unname(place)
            store.set_must_scrub()  # if this run is cut short, the next `encode` does it
        scrub(store, Budget(), reporter)
    return removed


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
