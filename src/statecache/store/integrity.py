"""Faults inside the catalog. SQLite checks its structure, but has no checksums of its own."""

import sqlite3
from collections.abc import Iterator

from statecache.files import digest
from statecache.progress import counted
from statecache.store.calibrations import Calibrations
from statecache.store.catalog import Catalog
from statecache.store.documents import UNREAD
from statecache.store.needs import Needs
from statecache.store.words import Words

_BAD_VECTORS = "FROM vectors WHERE checksum != checksum(CAST(windows AS BLOB))"
_BAD_CALIBRATION = """FROM calibration
    WHERE origin != 'int8' AND digest IS NOT checksum(CAST(ifnull(data, '') AS BLOB))"""
_BAD_SUMMARIES = "FROM summaries WHERE checksum != checksum(CAST(residual AS BLOB))"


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


def mend_catalog(catalog: Catalog) -> int:
    """Drop damaged rows, and make all that is derived again. Returns how many texts were lost."""
    catalog.execute("REINDEX")
    for text_id in (lost := _bad_texts(catalog)):
        _have_read_again(catalog, text_id)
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


def _have_read_again(catalog: Catalog, text_id: int) -> None:
    """The next `encode` takes the text from its file."""
    documents = "SELECT document_id FROM chunks WHERE text_id = ?"
    files = f"SELECT file_id FROM documents WHERE id IN ({documents})"
    folders = f"SELECT folder_id FROM files WHERE id IN ({files})"
    catalog.execute(f"UPDATE documents SET digest = '' WHERE id IN ({documents})", text_id)
    catalog.execute(f"UPDATE files SET {UNREAD} WHERE id IN ({files})", text_id)
    catalog.execute(f"UPDATE folders SET fingerprint = NULL WHERE id IN ({folders})", text_id)
