"""A corpus of any size from a little real text, with vectors that cost no model work."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from random import Random

import numpy as np

from statecache.arrays import Floats
from statecache.ingest.workers import Embed, Page, ThisProcess
from statecache.retrieve.embedder import Embedder
from statecache.store.config import Pinned

FILE_ROWS, FOLDER_FILES = 50, 100
TAKEN_SHARE = 0.45  # of each parent's words, so that the two fit in one chunk
NOISE = 0.3  # against a parent's unit vector


class MadeUp(ThisProcess):
    """A made-up chunk is the start of one real chunk and the end of another.

    Its vector is the sum of theirs, with noise. Any other text is embedded as usual.
    """

    def __init__(self, real: Sequence[str]) -> None:
        self._real, self._rng, self._noise = real, Random(0), np.random.default_rng(0)
        self._parents_by_hash: dict[int, tuple[int, int]] = {}
        self._real_windows: dict[str, Floats] = {}
        self._texts = self._all_texts()

    def write(self, folder: Path, chunks: int) -> None:
        """The next so many, the real ones first, as JSON Lines files in numbered folders."""
        texts = islice(self._texts, chunks)
        for number, rows in enumerate(iter(lambda: list(islice(texts, FILE_ROWS)), [])):
            path = folder / f"{folder.name}-{number // FOLDER_FILES}" / f"{number}.jsonl"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(json.dumps({"text": text}) + "\n" for text in rows))

    def embedding(self, pinned: Pinned, threads: int) -> Embed:
        embedder = Embedder(pinned, threads, bulk=True)

        def embedded(text: str) -> Floats:
            if text not in self._real_windows:
                self._real_windows[text] = embedder.embed(text)
            return self._real_windows[text]

        def windows(text: str) -> Floats:
            if not (parents := self._parents_by_hash.pop(hash(text), None)):
                return embedded(text)
            noise = self._noise.standard_normal((1, embedder.dimensions), np.float32)
            total = noise * NOISE / np.linalg.norm(noise)
            for parent in parents:
                total += embedded(self._real[parent])[0]
            return total / np.linalg.norm(total)

        def embed(pages: Iterable[Page]) -> Iterator[dict[int, Floats]]:
            return ({id: windows(text) for id, text in page} for page in pages)

        return embed

    def _all_texts(self) -> Iterator[str]:
        yield from self._real
        for serial in count():
            first, second = self._rng.choices(range(len(self._real)), k=2)
            start, end = self._real[first].split(), self._real[second].split()
            start = start[: int(TAKEN_SHARE * len(start))]
            end = end[len(end) - int(TAKEN_SHARE * len(end)) :]
            text = " ".join([*start, *end, str(serial)])  # the number makes each distinct
            self._parents_by_hash[hash(text)] = first, second
            yield text
