"""statecache, through its own command line wherever that shows the figure."""

import json
import shutil
import statistics
import sys
from pathlib import Path

from timing import CHUNK_TOKENS, CHUNKS, Figures, peak_bytes, run

from statecache.cache import cache_folder
from statecache.config import Settings
from statecache.engine.native.engine import packed_name
from statecache.measure.bench import decode_rate, write_corpus
from statecache.measure.sample import sample_questions
from statecache.model.folder import Model
from statecache.pipeline.reader import Reader

STATECACHE = Path(sys.executable).with_name("statecache")
TIMED_CHUNKS = 24  # that each round encodes
# Under uniform weights every chunk counts in full, and every one may be quoted.
FIRST_TOKEN = ("--weighting", "uniform", "--max-tokens", 1)


class Statecache:
    """int8 weights and states, hybrid retrieval, span decoding: the defaults."""

    def __init__(self, model: Model, folder: Path, threads: int, stored_chunks: int) -> None:
        self._model, self._folder, self.store = model, folder, folder / "store"
        self._engine = ("--backend", "native", "--threads", threads)
        self._reader = Reader(model, Settings(backend="native", threads=threads))
        self._encode(self.store, stored_chunks)
        self.command_ms()  # fills the user's cache

    def measure(self) -> Figures:
        encoded = self._encode(self._folder / "timed", TIMED_CHUNKS)
        shutil.rmtree(self._folder / "timed")
        rate, times = encoded["tokens"] / encoded["seconds"], self.first_tokens_ms(CHUNKS)
        return Figures(rate, decode_rate(self._reader), statistics.median(times))

    def first_tokens_ms(self, k: int, compose: str = "picaso-r", questions: int = 5) -> list[float]:
        """In one loaded process. Each question maps, checks and mixes its states anew."""
        rows = "".join(json.dumps({"question": q}) + "\n" for q in sample_questions()[:questions])
        batch = run(*self._query(k), "--compose", compose, "--batch", "-", stdin=rows)
        answers = list(map(json.loads, batch.stdout.splitlines()))
        assert all(len(answer["sources"]) == k for answer in answers)
        return [answer["timing_ms"]["first_token"] for answer in answers]

    def command_ms(self) -> float:
        """From the start of the process to its exit."""
        times = (
            run(*self._query(CHUNKS), question).milliseconds for question in sample_questions()
        )
        return statistics.median(times)

    def memory(self) -> tuple[int, int, int]:
        """The peak of a query without the embedder; its packed weights; its states."""
        peak = peak_bytes(*self._query(CHUNKS), "--retriever", "bm25", sample_questions()[0])
        packed = cache_folder() / packed_name(self._model.weights, "int8")
        status = json.loads(run(STATECACHE, "status", "--store", self.store, "--json").stdout)
        return peak, packed.stat().st_size, CHUNKS * status["bytes"]["states"] // status["states"]

    def _query(self, k: int) -> tuple[object, ...]:
        return STATECACHE, "query", "--store", self.store, "-k", k, *FIRST_TOKEN, *self._engine

    def _encode(self, store: Path, chunks: int) -> dict[str, float]:
        write_corpus(corpus := store.with_suffix(".jsonl"), self._reader, chunks)
        options = ("--model", self._model.name, "--chunk-tokens", CHUNK_TOKENS, *self._engine)
        encoded = run(STATECACHE, "encode", corpus, "--store", store, *options, "--json")
        return json.loads(encoded.stdout)
