"""Embeddings: kept in the catalog, and copied into FAISS files to be searched quickly.

Each file covers a fixed range of text ids. So building one takes bounded memory, a small change
rewrites little, and a range that has no file yet, or a damaged one, is searched from the catalog.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from statecache.files import atomic_write, bytes_digest
from statecache.store.catalog import Catalog

SEGMENT_TEXTS = 8192  # as in schema.sql's triggers


class Vectors:
    def __init__(self, catalog: Catalog, folder: Path) -> None:
        self._catalog, self.folder = catalog, folder

    def missing(self, after_id: int, limit: int) -> list[tuple[int, str]]:
        sql = """
            SELECT id, text FROM texts WHERE id > ? AND id NOT IN (SELECT text_id FROM vectors)
            ORDER BY id LIMIT ?"""
        with self._catalog.transaction():
            return self._catalog.rows(sql, after_id, limit)

    def count_missing(self) -> int:
        sql = "SELECT (SELECT count(*) FROM texts) - (SELECT count(*) FROM vectors)"
        return int(self._catalog.value(sql))

    def are_more_than(self, count: int) -> bool:
        return bool(self._catalog.value("SELECT id FROM texts LIMIT 1 OFFSET ?", count))

    def commit(self, windows_by_text: Mapping[int, bytes], dimensions: int) -> None:
        with self._catalog.transaction():
            sql = "INSERT INTO vectors VALUES (?1, ?2, checksum(?2))"
            self._catalog.execute_many(sql, windows_by_text.items())
            self._catalog.set_fact("dimensions", dimensions)
            self._catalog.note_change()

    def clear(self) -> None:
        self._catalog.execute("DELETE FROM vectors")

    def rows(self, text_ids: Iterable[int]) -> list[tuple[int, bytes]]:
        sql = """
            SELECT text_id, windows FROM vectors
            WHERE text_id IN (SELECT value FROM json_each(?))"""
        return self._catalog.rows(sql, json.dumps(list(text_ids)))

    def rows_in(self, ids: range) -> list[tuple[int, bytes]]:
        sql = "SELECT text_id, windows FROM vectors WHERE text_id >= ? AND text_id < ?"
        return self._catalog.rows(sql, ids.start, ids.stop)

    def segments(self) -> list[int]:
        sql = "SELECT min(text_id) FROM vectors WHERE text_id >= ?"
        segments, start = [], 0
        while (text_id := self._catalog.value(sql, start)) is not None:
            segments.append(text_id // SEGMENT_TEXTS)
            start = ids_in(segments[-1]).stop
        return segments

    def indexes(self) -> list[tuple[int, str, str]]:
        """The segment, name and checksum of each FAISS file."""
        return self._catalog.rows("SELECT segment, name, checksum FROM indexes")

    def read_index(self, name: str, checksum: str) -> bytes | None:
        try:
            data = (self.folder / name).read_bytes()
        except OSError:
            return None
        return data if bytes_digest(data) == checksum else None

    def unindexed(self) -> list[int]:
        """The segments that have no FAISS file."""
        with self._catalog.transaction():
            return sorted(set(self.segments()) - {segment for segment, *_ in self.indexes()})

    def write_index(self, segment: int) -> None:
        from statecache.store.nearest import build_index

        with self._catalog.transaction():
            rows, dimensions = self.rows_in(ids_in(segment)), self._catalog.fact("dimensions")
        data = build_index(rows, dimensions)
        checksum = bytes_digest(data)
        name = f"index-{checksum[:16]}.faiss"
        with atomic_write(self.folder / name) as file:
            file.write(data)
        with self._catalog.transaction():
            row = (segment, name, data.nbytes, checksum)
            self._catalog.execute("INSERT INTO indexes VALUES (?, ?, ?, ?)", *row)


def ids_in(segment: int) -> range:
    return range(segment * SEGMENT_TEXTS, (segment + 1) * SEGMENT_TEXTS)
