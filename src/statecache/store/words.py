"""The full-text index, as the writer keeps it. bm25.py searches it."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import PurePosixPath

from statecache.store.catalog import Catalog

MERGED_PAGES = 500

# Thai, kana, Han and Hangul: FTS5 would take a whole run of these for one word.
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff]+")


def searchable(text: str) -> str:
    """`text` as it is indexed. Removal repeats this, so it is part of the store's format."""
    if text.isascii():
        return text
    # By the one version of Unicode that every Python has.
    return _UNSPACED.sub(_characters_and_pairs, unicodedata.ucd_3_2_0.normalize("NFKC", text))


def _characters_and_pairs(run: re.Match[str]) -> str:
    pairs = (run[0][at : at + 2] for at in range(len(run[0]) - 1))
    return f" {' '.join((*run[0], *pairs))} "


def labels_of(headings: Iterable[str | None], paths: Iterable[str]) -> str:
    names = (PurePosixPath(path.removesuffix(".gz")).stem for path in paths)
    labels = "\n".join([*filter(None, headings), *names])
    return labels.encode(errors="replace").decode()


class Words:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def add(self, text_id: int, text: str, labels: str) -> None:
        sql = "INSERT INTO words (rowid, terms, labels) VALUES (?, ?, ?)"
        self._catalog.execute(sql, text_id, searchable(text), searchable(labels))

    def remove(self, text_id: int, text: str, labels: str) -> None:
        sql = "INSERT INTO words (words, rowid, terms, labels) VALUES ('delete', ?, ?, ?)"
        self._catalog.execute(sql, text_id, searchable(text), searchable(labels))

    def rebuild(self) -> None:
        self._catalog.execute("INSERT INTO words (words) VALUES ('delete-all')")
        for row in self._catalog.execute("SELECT id, text, labels FROM texts"):
            self.add(*row)

    def compact(self) -> None:
        """Removed texts take room until the index's segments are merged."""
        pages = -MERGED_PAGES  # negative starts a full merge, and positive goes on with it
        while True:
            before = self._catalog.value("SELECT total_changes()")
            self._catalog.execute("INSERT INTO words (words, rank) VALUES ('merge', ?)", pages)
            if self._catalog.value("SELECT total_changes()") - before < 2:  # it found no work
                return
            pages = MERGED_PAGES
            self._catalog.commit_if_due()
