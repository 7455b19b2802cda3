"""Chunks and files, as a reader sees them."""

import json
import os
from collections.abc import Container, Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from statecache.files import digest, file_digest, signature
from statecache.store.catalog import DamagedCatalogError, Tables

_PLACES = """chunks
    JOIN documents ON documents.id = document_id
    JOIN files ON files.id = documents.file_id"""
_ORIGIN = "root, files.path, signature, files.digest"


class Origin(NamedTuple):
    """A file as it was when it was read."""

    root: str
    path: str
    signature: str | None
    digest: str | None
    in_snapshot: bool  # the store is a snapshot, so the file may lie on another machine

    def is_stale(self) -> bool:
        file = Path(self.root, self.path)
        try:
            now = signature(file.stat())
            if now == self.signature:
                return False
            return not (self.digest and file.is_file() and _digest_as_of(file, now) == self.digest)
        except OSError:
            return not self.in_snapshot


@lru_cache(maxsize=1024)
def _digest_as_of(file: Path, signature: str) -> str:
    """Every hit of every question may lie in one large file that was only touched."""
    return file_digest(file)


class Chunk(NamedTuple):
    id: str
    line: int | None
    page: int | None
    heading: str | None
    text: str  # the document's own
    lead: str  # a line with as much of the heading as `text` lacks, or nothing
    tokens: int  # of `full_text`, with the separator
    text_digest: str
    state_key: str
    cached: bool
    capped: bool  # the size limit leaves its state out
    metadata: dict[str, Any] | None
    origin: Origin

    @property
    def full_text(self) -> str:
        """What the models read."""
        return self.lead + self.text


class FileSummary(NamedTuple):
    id: int
    origin: Origin
    problem: str | None
    documents: int
    chunks: int
    states: int  # chunks that have one


class Chunks(Tables):
    def by_id(self, chunk_id: str) -> Chunk | None:
        return self._first("name = ?", chunk_id)

    def by_text(self, text_id: int, file_ids: Container[int] | None = None) -> Chunk | None:
        """The first place of a text. None for one that a running `encode` is about to drop."""
        return self._first("text_id = ?", text_id, file_ids)

    def after(self, chunk_id: str) -> Chunk | None:
        """The next chunk of its document."""
        following = """chunks.rowid = (
            SELECT min(later.rowid) FROM chunks AS own JOIN chunks AS later USING (document_id)
            WHERE own.name = ? AND later.rowid > own.rowid)"""
        return self._first(following, chunk_id)

    def texts_by_line(self) -> dict[int, dict[str, int]]:
        """Of a store of one JSON Lines file: each row's texts in order, as ids by their digests."""
        sql = f"""SELECT line, texts.digest, text_id FROM {_PLACES}
            JOIN texts ON texts.id = text_id ORDER BY chunks.rowid"""
        texts: dict[int, dict[str, int]] = {}
        for line, text_digest, text_id in self._catalog.execute(sql):
            texts.setdefault(line, {})[text_digest] = text_id
        return texts

    def in_file(self, file_id: int) -> Iterator[Chunk]:
        return map(self._chunk, self._places("files.id = ?", file_id))

    def files(self) -> list[FileSummary]:
        """Every file that has documents or a problem, by path."""
        sql = f"""
            SELECT files.id, {_ORIGIN}, problem,
                (SELECT count(*) FROM documents WHERE file_id = files.id) AS documents,
                count(text_id), count(text_id) FILTER (WHERE has_state)
            FROM files JOIN sources ON sources.id = source_id
            LEFT JOIN chunks ON files.id = file_id LEFT JOIN needs USING (text_id)
            GROUP BY files.id HAVING documents OR problem NOTNULL
            ORDER BY root, files.path"""
        rows = self._catalog.execute(sql)
        return [FileSummary(row[0], self._origin(*row[1:5]), *row[5:]) for row in rows]

    def documents_by_origin(self) -> list[tuple[Origin, int]]:
        """Quicker than `files`, as it counts no chunks."""
        sql = f"""
            SELECT {_ORIGIN}, (SELECT count(*) FROM documents WHERE file_id = files.id)
            FROM files JOIN sources ON sources.id = source_id"""
        return [(self._origin(*row[:4]), row[4]) for row in self._catalog.execute(sql) if row[4]]

    def _first(
        self, condition: str, value: object, file_ids: Container[int] | None = None
    ) -> Chunk | None:
        for place in self._places(condition, value, 1 if file_ids is None else -1):
            if file_ids is None or place[0] in file_ids:
                return self._chunk(place)
        return None

    def _places(self, condition: str, value: object, limit: int = -1) -> list[tuple[Any, ...]]:
        heading = "heading, lead_chars" if self._catalog.format > 1 else "NULL, 0"
        sql = f"""
            SELECT files.id, name, line + line_offset, page, {heading}, text_id, metadata, {_ORIGIN}
            FROM {_PLACES} JOIN sources ON sources.id = source_id WHERE {condition}
            ORDER BY root, files.path, line + line_offset, chunks.rowid LIMIT ?"""
        return [(*row[:8], self._origin(*row[8:])) for row in self._catalog.rows(sql, value, limit)]

    def _chunk(self, place: tuple[Any, ...]) -> Chunk:
        _, name, line, page, heading, lead_chars, text_id, metadata, origin = place
        sql = """
            SELECT text, tokens, digest, state_key, has_state, is_capped AND NOT has_state
            FROM texts JOIN needs ON id = text_id WHERE id = ?"""
        [(text, tokens, kept, key, cached, capped)] = self._catalog.rows(sql, text_id)
        if digest(text) != kept:  # SQLite has no checksums of its own
            raise DamagedCatalogError(self._catalog.path, f"the checksum of chunk {name} fails")
        return Chunk(
            *(name, line, page, heading, text[lead_chars:], text[:lead_chars], tokens, kept, key),
            *(bool(cached), bool(capped), json.loads(metadata or "null"), origin),
        )

    def _origin(self, root: bytes, path: bytes, *as_read: str | None) -> Origin:
        folder = os.path.join(self._store, os.fsdecode(root))  # noqa: PTH118
        return Origin(folder, os.fsdecode(path), as_read[0], as_read[1], self._is_snapshot)

    @cached_property
    def _is_snapshot(self) -> bool:
        return self._catalog.fact("snapshot_of") == self._catalog.changed_ns()
