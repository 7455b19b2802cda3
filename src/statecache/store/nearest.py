"""Search by meaning: in the FAISS files, or in the catalog where a range has no sound one."""

import heapq
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from statecache.store.vectors import Vectors, ids_in

Floats = NDArray[np.float32]

FEW_TEXTS = 1024  # are searched sooner than FAISS is imported


class Nearest:
    def __init__(self, vectors: Vectors, warn: Callable[[str], None]) -> None:
        self._vectors, self._warn = vectors, warn
        self._index_by_name: dict[str, Any] = {}

    def cosines(self, vector: Floats, text_ids: Iterable[int]) -> dict[int, float]:
        """For each of the texts that has vectors, the cosine of its closest window."""
        return _cosines(self._vectors.rows(text_ids), vector)

    def best(self, vector: Floats, limit: int, among: Collection[int] | None) -> list[int]:
        if among is not None:
            cosines = self.cosines(vector, among)
        else:
            cosines, indexes = {}, self.load_indexes()
            for segment in self._vectors.segments():
                if segment in indexes:
                    cosines |= _search(indexes[segment], vector, limit)
                else:
                    cosines |= _cosines(self._vectors.rows_in(ids_in(segment)), vector)
        return heapq.nlargest(limit, cosines, key=cosines.__getitem__)

    def load_indexes(self) -> dict[int, Any]:
        """The current FAISS indexes by segment. Each file is read once."""
        listed = self._vectors.indexes() if self._vectors.are_more_than(FEW_TEXTS) else []
        known = self._index_by_name
        self._index_by_name = loaded = {
            name: known[name] if name in known else self._load(name, checksum)
            for _, name, checksum in listed
        }
        return {segment: loaded[name] for segment, name, _ in listed if loaded[name] is not None}

    def _load(self, name: str, checksum: str) -> Any:
        if data := self._vectors.read_index(name, checksum):
            return _faiss().deserialize_index(np.frombuffer(data, np.uint8))
        self._warn(
            f"{self._vectors.folder / name} is missing or damaged, so search is slower: "
            "`statecache repair` makes it again"
        )
        return None


def build_index(rows: Sequence[tuple[int, bytes]], dimensions: int) -> memoryview:
    faiss = _faiss()
    index = faiss.IndexIDMap(faiss.IndexFlatIP(dimensions))
    index.add_with_ids(*_windows(rows, dimensions))
    return faiss.serialize_index(index).data


def _faiss() -> Any:
    import faiss

    faiss.omp_set_num_threads(1)  # one question gains nothing, and an idle pool would spin
    return faiss


def _windows(
    rows: Sequence[tuple[int, bytes]], dimensions: int
) -> tuple[Floats, NDArray[np.int64]]:
    """The vectors of all `rows`, (windows, dimensions), and the text id of each."""
    windows = np.frombuffer(b"".join(blob for _, blob in rows), np.float32)
    ids = [text_id for text_id, blob in rows for _ in range(len(blob) // (4 * dimensions))]
    return windows.reshape(-1, dimensions), np.array(ids, np.int64)


def _cosines(rows: Sequence[tuple[int, bytes]], vector: Floats) -> dict[int, float]:
    windows, ids = _windows(rows, len(vector))
    cosines = np.vecdot(windows, vector)  # row by row, so that no score depends on its neighbours
    rising = np.argsort(cosines)  # a text's best comes last
    return dict(zip(ids[rising].tolist(), cosines[rising].tolist(), strict=True))


def _search(index: Any, vector: Floats, limit: int) -> dict[int, float]:
    """At least `limit` distinct texts, though one text's windows may take many of the places."""
    places = limit
    while True:
        places = min(2 * places, index.ntotal)
        cosines, ids = (found[0][::-1].tolist() for found in index.search(vector[None], places))
        best = dict(zip(ids, cosines, strict=True))  # reversed, so that a text's best comes last
        if len(best) >= limit or places == index.ntotal:
            return best
