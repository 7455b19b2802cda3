"""Embeddings, as the catalog keeps them. The FAISS files are copies."""

import json
from collections.abc import Iterable, Iterator, Mapping

from statecache.store.catalog import Catalog

PAGE_ROWS = 8192

Rows = list[tuple[int, bytes]]  # a text's id, and its windows


class Vectors:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def dimensions(self) -> int:
        return int(self._catalog.fact("dimensions"))

    def missing(self, after_id: int, limit: int) -> list[tuple[int, str]]:
        sql = """
            SELECT id, text FROM needs CROSS JOIN texts ON id = text_id
            WHERE NOT has_vector AND text_id > ? ORDER BY text_id LIMIT ?"""
        with self._catalog.transaction():
            return self._catalog.rows(sql, after_id, limit)

    def count_missing(self) -> int:
        return int(self._catalog.value("SELECT count(*) FROM needs WHERE NOT has_vector"))

    def commit(self, windows_by_text: Mapping[int, bytes], dimensions: int) -> None:
        with self._catalog.transaction():
            sql = "INSERT INTO vectors VALUES (?1, ?2, checksum(?2))"
            self._catalog.execute_many(sql, windows_by_text.items())
            self._catalog.set_fact("dimensions", dimensions)
            self._catalog.note_change()

    def clear(self) -> None:
        self._catalog.execute("DELETE FROM vectors")

    def rows(self, text_ids: Iterable[int]) -> Rows:
        sql = """
            SELECT text_id, windows FROM vectors
            WHERE text_id IN (SELECT value FROM json_each(?))"""
        return self._catalog.rows(sql, json.dumps(list(text_ids)))

    def pages(self, ids: range) -> Iterator[Rows]:
        sql = "SELECT text_id, windows FROM vectors WHERE text_id >= ? AND text_id < ?"
        rows = self._catalog.execute(sql, ids.start, ids.stop)
        while page := rows.fetchmany(PAGE_ROWS):
            yield page
