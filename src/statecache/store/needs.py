"""Which states are wanted, and which of those are still to be made."""

import sys
from typing import NamedTuple

from statecache.store.catalog import Catalog
from statecache.store.makeup import StateSize

_AGE = "modified, line, tie"
_NEWEST_FIRST = "modified DESC, line DESC, tie DESC"


class Pending(NamedTuple):
    text_ids: list[int]  # one for each state that is still to be made, the newest first
    tokens: int

    def bytes(self, size: StateSize) -> int:
        return size.of(len(self.text_ids), self.tokens)


class Counts(NamedTuple):
    """Of chunks."""

    total: int
    pending: int  # their state is still to be made
    capped: int  # the size limit leaves their state out


class Needs:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def keep_newest(self, limit_bytes: int, size: StateSize) -> None:
        """Cap all texts but those that fit, and unlist the states that only capped ones have."""
        self._catalog.execute("""
            UPDATE needs SET (modified, line) = (
                SELECT max(files.modified), ifnull(max(documents.line), 0) FROM chunks
                JOIN documents ON documents.id = document_id JOIN files ON files.id = chunks.file_id
                WHERE chunks.text_id = needs.text_id
            ) WHERE modified ISNULL""")
        sql = f"SELECT {_AGE} FROM needs ORDER BY {_NEWEST_FIRST} LIMIT ?, 1"
        count = self._count_fitting(min(limit_bytes, sys.maxsize), size)
        [newest_capped] = self._catalog.rows(sql, count) or [(float("-inf"), 0, "")]
        sql = f"""
            UPDATE needs SET is_capped = NOT is_capped
            WHERE is_capped != (({_AGE}) <= (?, ?, ?))"""
        self._catalog.execute(sql, *newest_capped)
        sql = """
            DELETE FROM states WHERE key IN (
                SELECT state_key FROM needs CROSS JOIN texts ON id = text_id
                WHERE is_capped AND has_state
            ) AND NOT EXISTS (
                SELECT 1 FROM texts JOIN needs ON id = text_id
                WHERE state_key = key AND NOT is_capped
            )"""
        if self._catalog.execute(sql).rowcount:
            self._catalog.note_change()

    def _count_fitting(self, limit_bytes: int, size: StateSize) -> int:
        if not size.per_token:
            return limit_bytes // size.fixed
        sql = f"""
            SELECT count(*) FROM (
                SELECT sum(? + ? * tokens) OVER (ORDER BY {_NEWEST_FIRST}) AS so_far
                FROM needs CROSS JOIN texts ON id = text_id
            ) WHERE so_far <= ?"""
        return int(self._catalog.value(sql, *size, limit_bytes))

    def pending(self) -> Pending:
        sql = """
            SELECT id, tokens FROM needs CROSS JOIN texts ON id = text_id
            WHERE NOT has_state AND NOT is_capped
            GROUP BY state_key ORDER BY max(modified) DESC, max(line) DESC, state_key"""
        text_ids, total = [], 0
        for text_id, tokens in self._catalog.execute(sql):
            text_ids.append(text_id)
            total += tokens
        return Pending(text_ids, total)

    def counts(self) -> Counts:
        sql = """
            SELECT total(chunks), total(chunks) FILTER (WHERE NOT has_state AND NOT is_capped),
                total(chunks) FILTER (WHERE NOT has_state AND is_capped)
            FROM needs"""
        return Counts(*map(int, self._catalog.rows(sql)[0]))

    def count_wrong(self) -> int:
        sql = """
            SELECT count(*) FROM (
                SELECT * FROM needs_afresh
                EXCEPT SELECT text_id, tie, chunks, has_vector, has_state FROM needs
            )"""
        return int(self._catalog.value(sql))

    def rebuild(self) -> None:
        self._catalog.execute("DELETE FROM needs")
        self._catalog.execute("INSERT INTO needs SELECT *, FALSE, NULL, NULL FROM needs_afresh")
