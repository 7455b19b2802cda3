"""Search by meaning. The FAISS files propose texts, and the catalog's exact vectors score them."""

import heapq
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from statecache.arrays import Floats
from statecache.store import indexes
from statecache.store.faiss_files import MappedIndex, windows_of
from statecache.store.ids import Ids
from statecache.store.indexes import Indexes, IndexFile, gaps_between
from statecache.store.vectors import Rows, Vectors


class Nearest:
    def __init__(self, vectors: Vectors, files: Indexes, warn: Callable[[str], None]) -> None:
        self._vectors, self._files, self._warn = vectors, files, warn
        self._index_by_name: dict[str, MappedIndex | None] = {}

    def cosines(self, vector: Floats, text_ids: Iterable[int]) -> dict[int, float]:
        """For each of the texts that has vectors, the cosine of its closest window."""
        return _cosines(self._vectors.rows(text_ids), vector)

    def best(self, vector: Floats, limit: int, among: Ids | None) -> list[int]:
        """`among` rises."""
        best: dict[int, float] = {}
        for cosines in self._candidates(vector, limit, among):
            best = dict(heapq.nlargest(limit, (best | cosines).items(), key=lambda pair: pair[1]))
        return list(best)

    def map_indexes(self) -> dict[IndexFile, MappedIndex]:
        """The sound ones. Each file is mapped once."""
        listed, known = self._files.listed(), self._index_by_name
        if sum(file.texts for file in listed) <= indexes.FEW_TEXTS:
            listed = []
        self._index_by_name = mapped = {
            file.name: known[file.name] if file.name in known else self._map(file)
            for file in listed
        }
        return {file: index for file in listed if (index := mapped[file.name])}

    def _map(self, file: IndexFile) -> MappedIndex | None:
        if data := self._files.map(file):
            return MappedIndex(data)
        self._warn(
            f"{self._files.path(file)} is missing or damaged, so search is slower: "
            "`statecache repair` makes it again"
        )
        return None

    def _candidates(
        self, vector: Floats, limit: int, among: Ids | None
    ) -> Iterator[dict[int, float]]:
        if among is not None and len(among) <= indexes.FEW_TEXTS:
            yield self.cosines(vector, among.tolist())
            return
        mapped = self.map_indexes()
        for file, index in mapped.items():
            wanted = None if among is None else among[slice(*among.searchsorted(_ends(file)))]
            if wanted is None or len(wanted):
                yield self._proposed(index, vector, limit, wanted)
        for gap in gaps_between([*mapped]):
            for page in self._vectors.pages(gap):
                yield _cosines(page if among is None else _only(page, among), vector)

    def _proposed(
        self, index: MappedIndex, vector: Floats, limit: int, wanted: Ids | None
    ) -> dict[int, float]:
        """`limit` texts or more, though removed ones or one text's windows take many places."""
        mask, places = None if wanted is None else np.bincount(wanted) > 0, 2 * limit
        while True:
            found = index.search(vector, places, mask)
            if len(cosines := self.cosines(vector, found)) >= limit or len(found) < places:
                return cosines
            places *= 4


def _ends(file: IndexFile) -> tuple[int, int]:
    return file.ids.start, file.ids.stop


def _only(rows: Rows, among: Ids) -> Rows:
    is_wanted = np.isin([text_id for text_id, _ in rows], among)
    return [rows[at] for at in np.flatnonzero(is_wanted)]


def _cosines(rows: Rows, vector: Floats) -> dict[int, float]:
    windows, ids = windows_of(rows, len(vector))
    cosines = np.vecdot(windows, vector)  # row by row, so that no score depends on its neighbours
    rising = np.argsort(cosines)  # a text's best comes last
    return dict(zip(ids[rising].tolist(), cosines[rising].tolist(), strict=True))
