"""Synthetic corpora and models, for benchmarks."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path
from random import Random

import numpy as np

from statecache import cache
from statecache.arrays import Floats
from statecache.errors import UsageError
from statecache.eval.records import write_texts
from statecache.ingest.workers import Embed, LocalWorkers, Page
from statecache.model.folder import Model, find_model
from statecache.model.synthetic import PUBLISHED_SHAPES, write_random_weights
from statecache.model.tokenizer import Prompts
from statecache.retrieve.embedder import Embedder
from statecache.sample import sample_questions, sample_words
from statecache.settings import BUILTIN, Settings
from statecache.store.config import Pinned

ROWS_PER_FILE, FILES_PER_FOLDER = 50, 100
PARENT_SHARE = 0.45  # of each parent's words, so that the two fit in one chunk
NOISE = 0.3  # against a parent's unit vector


@contextmanager
def random_model(folder: Path, shape: str) -> Iterator[Path]:
    """Writes one to `folder`. Afterwards its packed weights leave the user's cache."""
    config = PUBLISHED_SHAPES.get(shape) or PUBLISHED_SHAPES.get(f"mamba2-{shape}")
    if config is None:
        raise UsageError(f"there is no shape {shape}: use one of {', '.join(PUBLISHED_SHAPES)}")
    write_random_weights(folder, config)
    shutil.copy(find_model(BUILTIN).tokenizer.path, folder)
    digest = find_model(str(folder)).weights.digest
    try:
        yield folder
    finally:
        cache.forget(digest)


def random_texts(texts: int, words: int) -> Iterator[str]:
    rng, vocabulary = Random(0), sample_words()
    return (" ".join(rng.choices(vocabulary, k=words)) for _ in range(texts))


def full_chunks(model: Model, settings: Settings, chunks: int) -> Iterator[str]:
    """Texts that each fill one chunk, and that all match the first sample question in BM25 too."""
    limit = settings.chunk_tokens - len(Prompts(model.tokenizer, settings).separator)
    shared_word = sample_questions()[0].split()[0]
    for words in random_texts(chunks, limit):
        _, spans = model.tokenizer.encode_with_spans(text := f"{shared_word} {words}")
        yield text[: spans[limit - 1][1]]


class SyntheticCorpus(LocalWorkers):
    """A corpus of any size from a little real text, and workers that embed it with no model.

    A synthetic chunk is the start of one real chunk and the end of another. Its vector is the sum
    of theirs, with noise. Any other text is embedded as usual.
    """

    def __init__(self, real: Sequence[str]) -> None:
        self._real, self._rng, self._noise = real, Random(0), np.random.default_rng(0)
        self._parents_by_hash: dict[int, tuple[int, int]] = {}
        self._real_windows: dict[str, Floats] = {}
        self._texts = self._all_texts()

    def write(self, folder: Path, chunks: int) -> None:
        """The next `chunks`, the real ones first, as JSON Lines files in numbered folders."""
        texts = islice(self._texts, chunks)
        for number, rows in enumerate(iter(lambda: list(islice(texts, ROWS_PER_FILE)), [])):
            path = folder / f"{folder.name}-{number // FILES_PER_FOLDER}" / f"{number}.jsonl"
            path.parent.mkdir(parents=True, exist_ok=True)
            write_texts(path, rows)

    def load_embedder(self, pinned: Pinned, threads: int) -> Embed:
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
            start = start[: int(PARENT_SHARE * len(start))]
            end = end[len(end) - int(PARENT_SHARE * len(end)) :]
            text = " ".join([*start, *end, str(serial)])  # the number makes each distinct
            self._parents_by_hash[hash(text)] = first, second
            yield text
