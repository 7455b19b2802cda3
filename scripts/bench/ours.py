"""statecache, through its own command line wherever that shows the figure."""

import json
import shutil
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from statecache.cache import cache_folder
from statecache.engine.chunk_encoder import ChunkEncoder
from statecache.engine.native.engine import packed_name
from statecache.eval.bench import decode_rate
from statecache.eval.records import write_texts
from statecache.eval.synthetic import full_chunks
from statecache.eval.timing import run
from statecache.model.folder import Model
from statecache.sample import sample_questions
from statecache.settings import Settings

STATECACHE = Path(sys.executable).with_name("statecache")
CHUNK_TOKENS, CHUNKS = 256, 5  # what all three are measured on
TIMED_CHUNKS = 24  # that each round encodes
# Under uniform weights every chunk counts in full, and every one may be quoted.
FIRST_TOKEN = ("--weighting", "uniform", "--max-tokens", 1)


class Latency(NamedTuple):
    first_token_ms: float  # once loaded
    command_ms: float  # from the start of the process to its exit


def first_token_ms(output: str, chunks: int) -> float:
    answer = json.loads(output)
    assert len(answer["sources"]) == chunks
    return answer["timing_ms"]["first_token"]


class Statecache:
    """The defaults, but with int8 states: what `auto` keeps of random weights means nothing."""

    def __init__(self, model: Model, folder: Path, threads: int, stored_chunks: int) -> None:
        self._model, self._folder, self.store = model, folder, folder / "store"
        self._engine = ("--backend", "native", "--threads", threads)
        self._encoder = ChunkEncoder(model, Settings(backend="native", threads=threads))
        self._encode(self.store, stored_chunks)
        self.ask(CHUNKS)  # fills the user's cache

    def measure(self) -> list[float]:
        """The figures of a peer; then the whole command; then a later question's first token."""
        encoded = self._encode(self._folder / "timed", TIMED_CHUNKS)
        shutil.rmtree(self._folder / "timed")
        rates = encoded["tokens"] / encoded["seconds"], decode_rate(self._encoder)
        times = (*zip(*self.ask(CHUNKS), strict=True), self._later_first_tokens_ms())
        return [*rates, *map(statistics.median, times)]

    def ask(self, k: int, compose: str = "picaso-r", questions: int = 5) -> list[Latency]:
        """Each question in a process of its own."""
        command = (*self._query(k), "--compose", compose, "--json")
        runs = (run(*command, question) for question in sample_questions()[:questions])
        return [Latency(first_token_ms(ran.stdout, k), 1000 * ran.seconds) for ran in runs]

    def _later_first_tokens_ms(self) -> list[float]:
        """Each question mixes its states anew."""
        rows = "".join(json.dumps({"question": question}) + "\n" for question in sample_questions())
        _, *later = run(*self._query(CHUNKS), "--batch", "-", stdin=rows).stdout.splitlines()
        return [first_token_ms(line, CHUNKS) for line in later]

    def memory(self) -> tuple[int, int, int]:
        """The peak of a query without the embedder; its packed weights; its states."""
        peak = run(*self._query(CHUNKS), "--retriever", "bm25", sample_questions()[0]).peak_bytes
        packed = cache_folder() / packed_name(self._model.weights, "int8")
        status = json.loads(run(STATECACHE, "status", "--store", self.store, "--json").stdout)
        return peak, packed.stat().st_size, CHUNKS * status["bytes"]["states"] // status["states"]

    def _query(self, k: int) -> tuple[object, ...]:
        return STATECACHE, "query", "--store", self.store, "-k", k, *FIRST_TOKEN, *self._engine

    def _encode(self, store: Path, chunks: int) -> dict[str, float]:
        texts = full_chunks(self._model, self._encoder.settings, chunks)
        corpus = write_texts(store.with_suffix(".jsonl"), texts)
        options = ("--model", self._model.name, "--chunk-tokens", CHUNK_TOKENS, *self._engine)
        command = (STATECACHE, "encode", corpus, "--store", store, "--codec=int8", "--json")
        return json.loads(run(*command, *options).stdout)
