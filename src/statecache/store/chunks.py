"""Chunks and totals, as a reader sees them."""

import json
import os
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from statecache.files import file_digest, signature
from statecache.store.catalog import Catalog

_PLACES = """chunks
    JOIN documents ON documents.id = document_id
    JOIN files ON files.id = file_id"""


class Origin(NamedTuple):
    """A file as it was when it was read."""

    root: str
    path: str
    signature: str | None
    digest: str | None

    def is_stale(self) -> bool:
        file = Path(self.root, self.path)
        try:
            now = signature(file.stat())
            if now == self.signature:
                return False
            return not (self.digest and file.is_file() and _digest_as_of(file, now) == self.digest)
        except OSError:
            return True


@lru_cache(maxsize=1024)
def _digest_as_of(file: Path, signature: str) -> str:
    """Every hit of every question may lie in one large file that was only touched."""
    return file_digest(file)


class Chunk(NamedTuple):
    id: str
    line: int
    text: str
    tokens: int  # with the separator
    text_digest: str
    state_key: str
    cached: bool
    metadata: dict[str, Any] | None
    origin: Origin


class Totals(NamedTuple):
    documents: int
    chunks: int
    states: int
    pending: int  # chunks without a state
    state_bytes: int
    dead_bytes: int


class Chunks:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def by_id(self, chunk_id: str) -> Chunk | None:
        return self._first("name = ?", chunk_id)

    def by_text(self, text_id: int, path_glob: str | None) -> Chunk | None:
        """The first place of a text. None for one that a running `encode` is about to drop."""
        return self._first("text_id = ?", text_id, path_glob)

    def text_ids_under(self, path_glob: str) -> set[int]:
        files = self._catalog.execute("SELECT id, path FROM files")
        matching = [id for id, path in files if fnmatchcase(os.fsdecode(path), path_glob)]
        sql = f"SELECT text_id FROM {_PLACES} WHERE files.id IN (SELECT value FROM json_each(?))"
        return set(self._catalog.column(sql, json.dumps(matching)))

    def texts_by_line(self) -> dict[int, dict[str, int]]:
        """Of a store of one JSON Lines file: each row's texts in order, as ids by their digests."""
        sql = f"""SELECT line, texts.digest, text_id FROM {_PLACES}
            JOIN texts ON texts.id = text_id ORDER BY chunks.rowid"""
        texts: dict[int, dict[str, int]] = {}
        for line, text_digest, text_id in self._catalog.execute(sql):
            texts.setdefault(line, {})[text_digest] = text_id
        return texts

    def origins(self) -> list[tuple[Origin, int]]:
        """Every file that has documents, and how many."""
        sql = """
            SELECT root, files.path, signature, files.digest, count(*) FROM documents
            JOIN files ON files.id = file_id JOIN sources ON sources.id = source_id
            GROUP BY file_id"""
        return [(_origin(*row[:-1]), row[-1]) for row in self._catalog.execute(sql)]

    def totals(self) -> Totals:
        sql = """SELECT
            (SELECT count(*) FROM documents),
            (SELECT count(*) FROM chunks),
            (SELECT count(*) FROM states WHERE key IN (SELECT state_key FROM texts)),
            (SELECT count(*) FROM chunks JOIN texts ON texts.id = text_id
             WHERE state_key NOT IN (SELECT key FROM states)),
            (SELECT coalesce(sum(bytes), 0) FROM states),
            (SELECT coalesce(sum(state_bytes), 0) FROM shards)
                - (SELECT coalesce(sum(bytes), 0) FROM states)"""
        return Totals(*self._catalog.rows(sql)[0])

    def _first(self, condition: str, value: object, path_glob: str | None = None) -> Chunk | None:
        places = self._catalog.rows(
            f"""SELECT name, line + line_offset, text_id, metadata,
                root, files.path, signature, files.digest
            FROM {_PLACES} JOIN sources ON sources.id = source_id
            WHERE {condition} ORDER BY root, files.path, line + line_offset LIMIT ?""",
            *(value, 1 if path_glob is None else -1),
        )
        for name, line, text_id, metadata, *file in places:
            if fnmatchcase((origin := _origin(*file)).path, path_glob or "*"):
                sql = """SELECT text, tokens, digest, state_key,
                    state_key IN (SELECT key FROM states) FROM texts WHERE id = ?"""
                [(text, tokens, digest, key, cached)] = self._catalog.rows(sql, text_id)
                fields = json.loads(metadata or "null")
                return Chunk(name, line, text, tokens, digest, key, bool(cached), fields, origin)
        return None


def _origin(root: bytes, path: bytes, signature: str | None, digest: str | None) -> Origin:
    return Origin(os.fsdecode(root), os.fsdecode(path), signature, digest)
