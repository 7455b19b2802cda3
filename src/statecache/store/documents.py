"""Files, their documents and chunks, as the writer changes them."""

import os
from collections.abc import Callable
from typing import NamedTuple

from statecache.corpus.contents import Document
from statecache.store.catalog import Catalog
from statecache.store.sources import Folder
from statecache.store.words import Words

UNREAD = "signature = NULL, digest = NULL, bookmark = NULL"


class File(NamedTuple):
    id: int
    modified: float
    signature: str | None
    digest: str | None
    problem: str | None
    reading: int
    read_as: str | None
    has_secret: bool
    bookmark: str | None


class KnownDocument(NamedTuple):
    """A document, as an earlier reading left it."""

    id: int
    digest: str
    metadata: str | None


class Place(NamedTuple):
    """Of a chunk in its document."""

    line_offset: int
    page: int | None
    heading: str | None
    lead_chars: int


class Documents:
    def __init__(self, catalog: Catalog, words: Words) -> None:
        self._catalog, self._words = catalog, words

    def file(self, folder: Folder, path: str) -> File:
        """What is known of the file, which is listed if it was not."""
        place = (folder.source_id, os.fsencode(path))
        columns = ", ".join(File._fields)
        known = f"SELECT {columns} FROM files WHERE source_id = ? AND path = ?"
        new = f"INSERT INTO files (source_id, path, folder_id) VALUES (?, ?, ?) RETURNING {columns}"
        rows = self._catalog.rows(known, *place) or self._catalog.rows(new, *place, folder.id)
        return File(*rows[0])

    def files_in(self, folder: Folder) -> dict[str, int]:
        """Their ids, by their paths."""
        rows = self._catalog.execute("SELECT path, id FROM files WHERE folder_id = ?", folder.id)
        return {os.fsdecode(path): file_id for path, file_id in rows}

    def save_file(self, file: File) -> None:
        sql = """
            UPDATE files SET modified = ?2, signature = ?3, digest = ?4, problem = ?5, reading = ?6,
                read_as = ?7, has_secret = ?8, bookmark = ?9
            WHERE id = ?1"""
        self._catalog.execute(sql, *file)

    def mark_unread(self, file_id: int, problem: str) -> None:
        sql = f"UPDATE files SET {UNREAD}, problem = ? WHERE id = ?"
        self._catalog.execute(sql, problem, file_id)

    def count_in_file(self, file_id: int) -> int:
        return int(self._catalog.value("SELECT count(*) FROM documents WHERE file_id = ?", file_id))

    def remove_file(self, file_id: int) -> int:
        """Returns how many documents went with it."""
        count = self.count_in_file(file_id)
        self._catalog.execute("DELETE FROM files WHERE id = ?", file_id)
        if count:
            self._catalog.note_change()
        return count

    def unseen(self, file: File, key: str) -> KnownDocument | None:
        """A document with that key which this reading of `file` has not seen yet."""
        sql = """
            SELECT id, digest, metadata FROM documents
            WHERE file_id = ? AND key = ? AND reading < ? LIMIT 1"""
        rows = self._catalog.rows(sql, file.id, key, file.reading)
        return KnownDocument(*rows[0]) if rows else None

    def put(
        self,
        file: File,
        known: KnownDocument | None,
        document: Document,
        line: int | None,
        digest: str,
    ) -> int:
        """Mark a document as seen in this reading. With no `digest` it is left without chunks."""
        document_id: int = self._catalog.value(
            """INSERT INTO documents VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)
            ON CONFLICT (id) DO UPDATE SET reading = ?4, digest = ?5, line = ?6, metadata = ?7
            RETURNING id""",
            *(known and known.id, file.id, document.key, file.reading),
            *(digest, line, document.metadata),
        )
        if known and not digest:
            self._catalog.execute("DELETE FROM chunks WHERE document_id = ?", document_id)
        self._catalog.note_change()
        return document_id

    def finish(self, document_id: int, digest: str) -> None:
        """It has all its chunks."""
        self._catalog.execute("UPDATE documents SET digest = ? WHERE id = ?", digest, document_id)

    def texts_of(self, document_id: int) -> list[str]:
        """Of its chunks, in order."""
        sql = """
            SELECT substr(text, lead_chars + 1) FROM chunks CROSS JOIN texts ON id = text_id
            WHERE document_id = ? ORDER BY chunks.rowid"""
        return self._catalog.column(sql, document_id)

    def remove_unseen(self, file: File) -> int:
        """Remove the documents that this reading of `file` did not see; returns how many."""
        sql = "DELETE FROM documents WHERE file_id = ? AND reading < ?"
        if count := self._catalog.execute(sql, file.id, file.reading).rowcount:
            self._catalog.note_change()
        return count

    def text_id(self, digest: str) -> int | None:
        return self._catalog.value("SELECT id FROM texts WHERE digest = ?", digest)

    def add_text(self, digest: str, tokens: int, state_key: str, text: str, labels: str) -> int:
        sql = "INSERT INTO texts VALUES (NULL, ?, ?, ?, ?, ?) RETURNING id"
        text_id: int = self._catalog.value(sql, digest, tokens, state_key, text, labels)
        self._words.add(text_id, text, labels)
        return text_id

    def add_chunk(self, name: str, document_id: int, text_id: int, place: Place) -> None:
        sql = """
            INSERT INTO chunks
            SELECT ?1, id, file_id, ?3, ?4, ?5, ?6, ?7 FROM documents WHERE id = ?2"""
        self._catalog.execute(sql, name, document_id, text_id, *place)
        self._catalog.note_change()

    def cut_again(self) -> None:
        """Have the next run read every file, and cut every document again."""
        self._catalog.execute("UPDATE folders SET fingerprint = NULL")
        self._catalog.execute("UPDATE files SET read_as = '', bookmark = NULL")
        self._catalog.execute("UPDATE documents SET digest = ''")
        self._catalog.execute("DELETE FROM facts WHERE name = 'has_old_chunks'")

    def rekey(self, measure: Callable[[str], tuple[int, str]]) -> None:
        """Give every text the count of tokens and the state key that `measure` finds."""
        for text_id in self._catalog.column("SELECT id FROM texts"):
            text = self._catalog.value("SELECT text FROM texts WHERE id = ?", text_id)
            sql = "UPDATE texts SET tokens = ?, state_key = ? WHERE id = ?"
            self._catalog.execute(sql, *measure(text), text_id)
            self._catalog.commit_if_due()

    def settle_texts(self) -> None:
        """Of the texts whose places have changed, remove the unused and relabel the rest.

        Left until all sources are read, so that text which has only moved keeps its state.
        """
        changed = "SELECT text_id FROM needs WHERE modified ISNULL AND {} ORDER BY text_id"
        for text_id in self._catalog.column(changed.format("NOT chunks")):
            sql = "DELETE FROM texts WHERE id = ? RETURNING text, labels"
            self._words.remove(text_id, *self._catalog.rows(sql, text_id)[0])
            self._catalog.commit_if_due()
        for text_id in self._catalog.column(changed.format("chunks")):
            self._words.relabel(text_id)
            self._catalog.commit_if_due()
