"""Sources, their files, documents and chunks, as the writer changes them."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from statecache.corpus.readers import Document
from statecache.store.catalog import Catalog
from statecache.store.words import Words


class Source(NamedTuple):
    id: int
    path: Path
    root: Path


class File(NamedTuple):
    id: int
    signature: str | None
    digest: str | None
    problem: str | None
    reading: int


class Documents:
    def __init__(self, catalog: Catalog, words: Words) -> None:
        self._catalog, self._words = catalog, words

    def sources(self) -> list[Source]:
        rows = self._catalog.rows("SELECT id, path, root FROM sources ORDER BY id")
        return [Source(id, *(Path(os.fsdecode(path)) for path in paths)) for id, *paths in rows]

    def add_source(self, path: Path, root: Path) -> None:
        sql = "INSERT INTO sources (path, root) VALUES (?, ?)"
        self._catalog.execute(sql, os.fsencode(path), os.fsencode(root))

    def count_in_source(self, source: Source) -> int:
        sql = "SELECT count(*) FROM documents JOIN files ON files.id = file_id WHERE source_id = ?"
        return int(self._catalog.value(sql, source.id))

    def remove_source(self, source: Source) -> int:
        """Returns how many documents went with it."""
        count = self.count_in_source(source)
        self._catalog.execute("DELETE FROM sources WHERE id = ?", source.id)
        return count

    def file(self, source: Source, path: str) -> File:
        """What is known of the file, which is listed if it was not."""
        place = (source.id, os.fsencode(path))
        columns = ", ".join(File._fields)
        known = f"SELECT {columns} FROM files WHERE source_id = ? AND path = ?"
        new = f"INSERT INTO files (source_id, path) VALUES (?, ?) RETURNING {columns}"
        return File(*(self._catalog.rows(known, *place) or self._catalog.rows(new, *place))[0])

    def file_paths(self, source: Source) -> Iterator[tuple[int, str]]:
        sql = "SELECT id, path FROM files WHERE source_id = ?"
        return ((id, os.fsdecode(path)) for id, path in self._catalog.execute(sql, source.id))

    def save_file(self, file: File) -> None:
        sql = (
            "UPDATE files SET signature = ?2, digest = ?3, problem = ?4, reading = ?5 WHERE id = ?1"
        )
        self._catalog.execute(sql, *file)

    def count_in_file(self, file_id: int) -> int:
        return int(self._catalog.value("SELECT count(*) FROM documents WHERE file_id = ?", file_id))

    def remove_file(self, file_id: int) -> int:
        """Returns how many documents went with it."""
        count = self.count_in_file(file_id)
        self._catalog.execute("DELETE FROM files WHERE id = ?", file_id)
        return count

    def put(self, file: File, document: Document, digest: str) -> tuple[int, str | None]:
        """Note a document as met in this reading of `file`. Returns its id and former digest.

        If the digest differs, the document is left without chunks.
        """
        sql = (
            "SELECT id, digest FROM documents WHERE file_id = ? AND key = ? AND reading < ? LIMIT 1"
        )
        known = self._catalog.rows(sql, file.id, document.key, file.reading)
        known_id, former = known[0] if known else (None, None)
        document_id = self._catalog.value(
            """INSERT INTO documents VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)
            ON CONFLICT (id) DO UPDATE SET reading = ?4, digest = ?5, line = ?6, metadata = ?7
            RETURNING id""",
            *(known_id, file.id, document.key, file.reading),
            *(digest, document.row or 1, document.metadata),
        )
        if former != digest:
            self._catalog.execute("DELETE FROM chunks WHERE document_id = ?", document_id)
        return document_id, former

    def remove_unmet(self, file: File) -> int:
        """Remove the documents that this reading of `file` did not meet; returns how many."""
        sql = "DELETE FROM documents WHERE file_id = ? AND reading < ?"
        return self._catalog.execute(sql, file.id, file.reading).rowcount

    def text_id(self, digest: str) -> int | None:
        text_id: int | None = self._catalog.value("SELECT id FROM texts WHERE digest = ?", digest)
        return text_id

    def add_text(self, digest: str, tokens: int, state_key: str, text: str) -> int:
        sql = "INSERT INTO texts VALUES (NULL, ?, ?, ?, ?) RETURNING id"
        text_id: int = self._catalog.value(sql, digest, tokens, state_key, text)
        self._words.add(text_id, text)
        return text_id

    def add_chunk(self, name: str, document_id: int, text_id: int, line_offset: int) -> None:
        sql = "INSERT INTO chunks VALUES (?, ?, ?, ?)"
        self._catalog.execute(sql, name, document_id, text_id, line_offset)

    def remove_unused_texts(self) -> None:
        """Left until all sources are read, so that text which has only moved keeps its state."""
        sql = "SELECT id FROM texts WHERE id NOT IN (SELECT text_id FROM chunks)"
        for text_id in self._catalog.column(sql):
            text = self._catalog.value("DELETE FROM texts WHERE id = ? RETURNING text", text_id)
            self._words.remove(text_id, text)
            self._catalog.commit_if_due()
