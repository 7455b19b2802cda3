"""Finding damage, and repairing the catalog.

A check changes nothing, and holds up a writer only while it copies the catalog. SQLite checks its
own structure, but has no checksums.
"""

import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from statecache.files import digest
from statecache.progress import Reporter, counted
from statecache.store.calibrations import Calibrations
from statecache.store.catalog import Catalog
from statecache.store.documents import UNREAD
from statecache.store.inventory import Inventory, StoreFile
from statecache.store.location import SHARDS
from statecache.store.shards import Needs
from statecache.store.store import Store
from statecache.store.words import Words

_BAD_VECTORS = "FROM vectors WHERE checksum != checksum(CAST(windows AS BLOB))"
_BAD_CALIBRATION = """FROM calibration
    WHERE origin != 'int8' AND digest IS NOT checksum(CAST(ifnull(data, '') AS BLOB))"""
_BAD_SUMMARIES = "FROM summaries WHERE checksum != checksum(CAST(residual AS BLOB))"


class Findings(NamedTuple):
    catalog_faults: list[str]
    file_faults: dict[StoreFile, str]
    files: list[StoreFile]  # none if the catalog cannot be trusted to list them


def examine(store: Store, reporter: Reporter, *, deep: bool) -> Findings:
    with Catalog.private(store.catalog.path) as copy:
        copy.copy_from(store.catalog)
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


def _misplaced(store: Store, file: StoreFile) -> str | None:
    """The file may be intact, and the catalog's record of its states wrong."""
    folder, _, name = file.path.partition("/")
    if folder == SHARDS and not all(state.is_intact() for state in store.shards.map_whole(name)):
        return "lacks a state that the catalog lists"
    return None


def catalog_faults(copy: Catalog, *, deep: bool) -> list[str]:
    """Of a private copy: the checks take long, and one of them counts as a write."""
    faults: list[str] = []
    try:
        faults += _structural_faults(copy, deep)
        faults += _faults_in_rows(copy) if deep and not faults else ()
    except sqlite3.DatabaseError as error:
        if not getattr(error, "sqlite_errorname", "").startswith("SQLITE_CORRUPT"):
            raise
        faults.append(str(error))
    return faults


def repair_catalog(catalog: Catalog) -> int:
    """Drop damaged rows, and make all that is derived again. Returns how many texts were lost."""
    catalog.execute("REINDEX")
    for text_id in (lost := _bad_texts(catalog)):
        _mark_for_rereading(catalog, text_id)
        catalog.execute("DELETE FROM chunks WHERE text_id = ?", text_id)
        catalog.execute("DELETE FROM texts WHERE id = ?", text_id)
    catalog.execute(f"DELETE {_BAD_VECTORS}")
    catalog.execute(f"DELETE FROM states WHERE key IN (SELECT key {_BAD_SUMMARIES})")
    if catalog.value(f"SELECT 1 {_BAD_CALIBRATION}"):
        Calibrations(catalog).drop()
    Words(catalog).rebuild()
    Needs(catalog).rebuild()
    catalog.note_change()
    return len(lost)


def _structural_faults(catalog: Catalog, deep: bool) -> Iterator[str]:
    verdict = catalog.value(f"PRAGMA {'integrity_check' if deep else 'quick_check'}(1)")
    if verdict != "ok":
        yield " ".join(verdict.split())
    elif broken := catalog.rows("PRAGMA foreign_key_check"):
        yield f"{counted(len(broken), 'row')} of {broken[0][0]} refer to nothing"
    else:
        catalog.execute("INSERT INTO words (words) VALUES ('integrity-check')")


def _faults_in_rows(catalog: Catalog) -> Iterator[str]:
    counts = {
        "text": len(_bad_texts(catalog)),
        "embedding": catalog.value(f"SELECT count(*) {_BAD_VECTORS}"),
        "state summary": catalog.value(f"SELECT count(*) {_BAD_SUMMARIES}"),
        "calibration": catalog.value(f"SELECT count(*) {_BAD_CALIBRATION}"),
    }
    yield from (f"the checksum fails for {n:,} {kind} rows" for kind, n in counts.items() if n)
    if wrong := Needs(catalog).count_wrong():
        yield f"the record of what is left to do is wrong for {counted(wrong, 'text')}"


def _bad_texts(catalog: Catalog) -> list[int]:
    rows = catalog.execute("SELECT id, CAST(digest AS BLOB), CAST(text AS BLOB) FROM texts")
    return [id for id, kept, text in rows if digest(text.decode(errors="replace")).encode() != kept]


def _mark_for_rereading(catalog: Catalog, text_id: int) -> None:
    """The next `encode` takes the text from its file."""
    documents = "SELECT document_id FROM chunks WHERE text_id = ?"
    files = f"SELECT file_id FROM documents WHERE id IN ({documents})"
    folders = f"SELECT folder_id FROM files WHERE id IN ({files})"
    catalog.execute(f"UPDATE documents SET digest = '' WHERE id IN ({documents})", text_id)
    catalog.execute(f"UPDATE files SET {UNREAD} WHERE id IN ({files})", text_id)
    catalog.execute(f"UPDATE folders SET fingerprint = NULL WHERE id IN ({folders})", text_id)
