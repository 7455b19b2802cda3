"""`check`. It changes nothing, and holds up a writer only while it copies the catalog."""

from typing import NamedTuple

from statecache.progress import Reporter
from statecache.store.catalog import Catalog
from statecache.store.integrity import catalog_faults
from statecache.store.inventory import Inventory, Listed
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
            if fault := file.fault(store.folder, deep=deep):
                with store.transaction():  # a writer may have done away with it since
                    if store.inventory.is_listed(file):
                        file_faults[file] = fault
            advance(1)
    return Findings([], file_faults, files)
