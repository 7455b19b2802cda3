"""Embeddings: kept in the catalog, and copied into FAISS files to be searched quickly.

Each file covers a fixed range of text ids. So building one takes bounded memory, a small change
rewrites little, and a range that has no file yet, or a damaged one, is searched from the catalog.
"""

import heapq
import json
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from statecache.files import atomic_write
from statecache.store.catalog import Catalog

SEGMENT_TEXTS = 8192  # as in schema.sql's triggers
INDEX_FILES = "index-*.faiss*"

Floats = NDArray[np.float32]


class Vectors:
    def __init__(self, catalog: Catalog, folder: Path, warn: Callable[[str], None]) -> None:
        self._catalog, self._folder, self._warn = catalog, folder, warn
        self._index_by_name: dict[str, Any] = {}

    def missing(self, after_id: int, limit: int) -> list[tuple[int, str]]:
        sql = """
            SELECT id, text FROM texts WHERE id > ? AND id NOT IN (SELECT text_id FROM vectors)
            ORDER BY id LIMIT ?"""
        with self._catalog.transaction():
            return self._catalog.rows(sql, after_id, limit)

    def count_missing(self) -> int:
        sql = "SELECT (SELECT count(*) FROM texts) - (SELECT count(*) FROM vectors)"
        return int(self._catalog.value(sql))

    def commit(self, windows_by_text: dict[int, Floats]) -> None:
        rows = ((text_id, windows.tobytes()) for text_id, windows in windows_by_text.items())
        with self._catalog.transaction():
            self._catalog.execute_many("INSERT INTO vectors VALUES (?, ?)", rows)
            self._catalog.set_fact("dimensions", next(iter(windows_by_text.values())).shape[1])

    def cosines(self, vector: Floats, text_ids: Iterable[int]) -> dict[int, float]:
        """For each of the texts that has vectors, the cosine of its closest window."""
        sql = "SELECT * FROM vectors WHERE text_id IN (SELECT value FROM json_each(?))"
        return {
            text_id: float((_windows(blob, len(vector)) @ vector).max())
            for text_id, blob in self._catalog.execute(sql, json.dumps(list(text_ids)))
        }

    def nearest(self, vector: Floats, limit: int, among: Collection[int] | None) -> list[int]:
        if among is not None:
            cosines = self.cosines(vector, among)
        else:
            cosines, indexes = {}, self.load_indexes()
            for segment in self._segments():
                if segment in indexes:
                    cosines |= _search(indexes[segment], vector, limit)
                else:
                    cosines |= self.cosines(vector, _ids_in(segment))
        return heapq.nlargest(limit, cosines, key=cosines.__getitem__)

    def load_indexes(self) -> dict[int, Any]:
        """The current FAISS indexes by segment. Each file is read once."""
        listed = self._catalog.rows("SELECT segment, name, checksum FROM indexes")
        known = self._index_by_name
        self._index_by_name = loaded = {
            name: known[name] if name in known else self._load(name, checksum)
            for _, name, checksum in listed
        }
        return {segment: loaded[name] for segment, name, _ in listed if loaded[name] is not None}

    def write_indexes(self) -> None:
        """Give every segment a sound file, and delete the files that are no longer listed."""
        with self._catalog.transaction():
            listed = self._catalog.rows("SELECT segment, name, checksum FROM indexes")
            segments, dimensions = self._segments(), self._catalog.fact("dimensions")
        name_by_segment = {s: name for s, name, checksum in listed if self._read(name, checksum)}
        for segment in segments:
            if segment not in name_by_segment:
                name_by_segment[segment] = self._write_index(segment, dimensions)
        for path in self._folder.glob(INDEX_FILES):
            if path.name not in name_by_segment.values():
                path.unlink()

    def _segments(self) -> list[int]:
        sql = "SELECT min(text_id) FROM vectors WHERE text_id >= ?"
        segments, start = [], 0
        while (text_id := self._catalog.value(sql, start)) is not None:
            segments.append(text_id // SEGMENT_TEXTS)
            start = _ids_in(segments[-1]).stop
        return segments

    def _write_index(self, segment: int, dimensions: int) -> str:
        faiss, ids = _faiss(), _ids_in(segment)
        index = faiss.IndexIDMap(faiss.IndexFlatIP(dimensions))
        with self._catalog.transaction():
            sql = "SELECT * FROM vectors WHERE text_id >= ? AND text_id < ?"
            for text_id, blob in self._catalog.execute(sql, ids.start, ids.stop):
                windows = _windows(blob, dimensions)
                index.add_with_ids(windows, np.full(len(windows), text_id))
            generation = (self._catalog.fact("index_generation") or 0) + 1
        name, data = f"index-{generation}.faiss", faiss.serialize_index(index)
        with atomic_write(self._folder / name) as file:
            file.write(data)
        with self._catalog.transaction():
            self._catalog.set_fact("index_generation", generation)
            row = (segment, name, xxhash.xxh3_64_hexdigest(data))
            self._catalog.execute("REPLACE INTO indexes VALUES (?, ?, ?)", *row)
        return name

    def _read(self, name: str, checksum: str) -> bytes | None:
        try:
            data = (self._folder / name).read_bytes()
        except OSError:
            return None
        return data if xxhash.xxh3_64_hexdigest(data) == checksum else None

    def _load(self, name: str, checksum: str) -> Any:
        if data := self._read(name, checksum):
            return _faiss().deserialize_index(np.frombuffer(data, np.uint8))
        self._warn(
            f"{self._folder / name} is missing or damaged, so search is slower: "
            "`statecache encode` makes it again"
        )
        return None


def _faiss() -> Any:
    import faiss

    faiss.omp_set_num_threads(1)  # one question gains nothing, and an idle pool would spin
    return faiss


def _ids_in(segment: int) -> range:
    return range(segment * SEGMENT_TEXTS, (segment + 1) * SEGMENT_TEXTS)


def _windows(blob: bytes, dimensions: int) -> Floats:
    return np.frombuffer(blob, np.float32).reshape(-1, dimensions)


def _search(index: Any, vector: Floats, limit: int) -> dict[int, float]:
    """At least `limit` distinct texts, though one text's windows may take many of the places."""
    places = limit
    while True:
        places = min(2 * places, index.ntotal)
        cosines, ids = (found[0][::-1].tolist() for found in index.search(vector[None], places))
        best = dict(zip(ids, cosines, strict=True))  # reversed, so that a text's best comes last
        if len(best) >= limit or places == index.ntotal:
            return best
