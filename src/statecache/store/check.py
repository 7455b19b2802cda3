"""`check`. It changes nothing, and holds up a writer only while it copies the catalog."""

from typing import NamedTuple

from statecache.progress import Reporter
from statecache.store.catalog import Catalog
from statecache.store.integrity import catalog_faults
from statecache.store.inventory import Inventory, Listed
from statecache.store.location import SHARDS
from statecache.store.store import Store


class Findings(NamedTuple):
    catalog_faults: list[str]
    file_faults: dict[Listed, str]
    files: list[Listed]  # none if the catalog cannot be trusted to list them


def examine(store: Store, reporter: Reporter, *, deep: bool) -> Findings:
    with Catalog.private(store.catalog.path) as copy:
        copy.become(store.catalog)
        if faults := catalog_faults(copy, deep=deep):
            return Findings(faults, {}, [])
        files = Inventory(copy).listed()

    file_faults = {}
    with reporter.task("checking", len(files), "files") as advance:
        for file in files:
            if fault := file.fault(store.folder, deep=deep) or (deep and _misplaced(store, file)):
                with store.transaction():  # a writer may have done away with it since
                    if store.inventory.is_listed(file):
                        file_faults[file] = fault
            advance(1)
    return Findings([], file_faults, files)


def _misplaced(store: Store, file: Listed) -> str | None:
    """The file may be sound, and the catalog's record of its states not."""
    folder, _, name = file.path.partition("/")
    if folder == SHARDS and not all(state.is_sound() for state in store.shards.map_whole(name)):
        return "lacks a state that the catalog lists"
    return None
