"""Dense search. The FAISS files propose texts, and the catalog's exact vectors score them.

A file has exact vectors while they are few, and else IVF lists of 8-bit codes.
"""

import heapq
import io
import math
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from statecache.arrays import Floats, Ids
from statecache.store import indexes
from statecache.store.indexes import Indexes, IndexFile, Rows, Vectors, gaps_between

EXACT_TEXTS = 16_384
TRAINING_TEXTS_PER_LIST, TRAINING_ROUNDS = 40, 8
# A search reads this share of the lists, and more if those hold under EXACT_TEXTS wanted texts.
PROBED_SHARE = 1 / 5


def windows_of(rows: Rows, dimensions: int) -> tuple[Floats, Ids]:
    """The vectors of all `rows`, (windows, dimensions), and the text id of each."""
    windows = np.frombuffer(b"".join(blob for _, blob in rows), np.float32)
    ids = [text_id for text_id, blob in rows for _ in range(len(blob) // (4 * dimensions))]
    return windows.reshape(-1, dimensions), np.array(ids, np.int64)


def build(vectors: Vectors, ids: range, texts: int) -> tuple[memoryview, int]:
    """The file, and the size of its head: all that FAISS parses, or all that it always reads."""
    faiss, dimensions = _faiss(), vectors.dimensions()
    if is_exact := texts <= EXACT_TEXTS:
        index = faiss.IndexIDMap(faiss.IndexFlatIP(dimensions))
    else:
        lists = 2 * math.isqrt(texts)
        index = faiss.index_factory(dimensions, f"IVF{lists},SQ8", faiss.METRIC_INNER_PRODUCT)
        index.by_residual, index.cp.niter = False, TRAINING_ROUNDS
        index.cp.min_points_per_centroid = 1  # or it prints a warning of its own
        one_in = max(1, texts // (TRAINING_TEXTS_PER_LIST * lists))
        sample = [row for page in vectors.pages(ids) for row in page[::one_in]]
        index.train(windows_of(sample, dimensions)[0])
    for page in vectors.pages(ids):
        index.add_with_ids(*windows_of(page, dimensions))
    faiss.write_index(index, faiss.PyCallbackIOWriter((file := io.BytesIO()).write))
    in_lists = 0 if is_exact else index.ntotal * (index.code_size + 8)
    return file.getbuffer(), file.tell() - in_lists


class ExactIndex:
    """A file of exact vectors, read without FAISS, which takes longer to import than to search.

    It opens with its type, its dimensions and its count, and ends with two arrays, each after its
    length: the windows, and their texts' ids.
    """

    def __init__(self, data: memoryview) -> None:
        dimensions, count = struct.unpack_from("=iq", data, 4)
        ids_at = len(data) - 8 * count
        windows = data[ids_at - 8 - 4 * dimensions * count : ids_at - 8]
        # Copies, as the file does not align them.
        self._windows = np.frombuffer(windows, np.float32).reshape(count, dimensions).copy()
        self._ids = np.frombuffer(data[ids_at:], np.int64).copy()

    def search(self, vector: Floats, places: int, wanted: NDArray[np.bool_] | None) -> list[int]:
        """As `FaissIndex.search`."""
        ids = self._ids[np.argsort(-np.vecdot(self._windows, vector))]
        if wanted is not None:
            ids = ids[np.isin(ids, np.flatnonzero(wanted), kind="table")]
        return ids[:places].tolist()


class FaissIndex:
    def __init__(self, data: memoryview) -> None:
        self._faiss = faiss = _faiss()
        self._data = np.frombuffer(data, np.uint8)  # the index points into it
        self._index = faiss.read_index(
            faiss.ZeroCopyIOReader(faiss.swig_ptr(self._data), len(data))
        )

    def search(self, vector: Floats, places: int, wanted: NDArray[np.bool_] | None) -> list[int]:
        """A text's id for each of the best windows. `wanted` is a mask over all ids."""
        faiss, index, options = self._faiss, self._index, {}
        if wanted is not None:
            bitmap = np.packbits(wanted, bitorder="little")
            options["sel"] = faiss.IDSelectorBitmap(len(bitmap), faiss.swig_ptr(bitmap))
        if isinstance(index, faiss.IndexIVF):
            # Under a filter, as many wanted texts are scored as there would be texts without one.
            scored = max(EXACT_TEXTS, PROBED_SHARE * index.ntotal, places)
            share = scored / (index.ntotal if wanted is None else max(1, int(wanted.sum())))
            nprobe = math.ceil(min(share, 1) * index.nlist)
            parameters = faiss.SearchParametersIVF(nprobe=nprobe, **options)
        else:
            parameters = faiss.SearchParameters(**options)
        [found] = index.search(vector[None], places, params=parameters)[1]
        return found[found >= 0].tolist()


MappedIndex = ExactIndex | FaissIndex


def open_index(file: IndexFile, data: memoryview) -> MappedIndex:
    """A file with no lists is all head."""
    return ExactIndex(data) if file.head_bytes == file.bytes else FaissIndex(data)


def _faiss() -> Any:
    import faiss

    faiss.omp_set_num_threads(1)  # one question gains nothing, and an idle pool would spin
    return faiss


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
        """The intact index files. Each is mapped once."""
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
            return open_index(file, data)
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
            ends = file.ids.start, file.ids.stop
            wanted = None if among is None else among[slice(*among.searchsorted(ends))]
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


def _only(rows: Rows, among: Ids) -> Rows:
    is_wanted = np.isin([text_id for text_id, _ in rows], among)
    return [rows[at] for at in np.flatnonzero(is_wanted)]


def _cosines(rows: Rows, vector: Floats) -> dict[int, float]:
    windows, ids = windows_of(rows, len(vector))
    cosines = np.vecdot(windows, vector)  # row by row, so that no score depends on its neighbours
    rising = np.argsort(cosines)  # a text's best comes last
    return dict(zip(ids[rising].tolist(), cosines[rising].tolist(), strict=True))
