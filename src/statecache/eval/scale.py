"""`bench scale`: whole commands on stores of growing size, and recall against exhaustive search."""

import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from random import Random
from typing import NamedTuple

import msgspec
import numpy as np

from statecache.corpus.patterns import Rules
from statecache.errors import InputError, UsageError
from statecache.eval.synthetic import SyntheticCorpus
from statecache.eval.timing import STATECACHE, Run, Stats, run
from statecache.ingest.encode import Options, encode
from statecache.progress import Reporter
from statecache.retrieve.embedder import Embedder
from statecache.retrieve.hybrid import CANDIDATES
from statecache.session import Session
from statecache.settings import NO_EMBEDDER
from statecache.settings.overrides import Overrides
from statecache.store.bm25 import Bm25
from statecache.store.indexes import ALL_IDS
from statecache.store.nearest import windows_of
from statecache.store.store import Store

STATE_BUDGET_BYTES = 20_000_000
MIN_REAL_CHUNKS = 1000
REAL_COUNT_FILE = "real-chunks"
RANDOM_QUESTIONS, QUESTION_WORDS = 200, 10
COMMON_WORDS = "What was one of the first that they used in it, and is it also known for this?"
NARROW_PATH, BROAD_PATH = "part0-0/?.jsonl", "*[02468].jsonl"  # ten files, and half of them

RECALL_AT = 10
SEARCH_LIMIT = RECALL_AT + CANDIDATES  # as a search with that k asks for
TIE = 1e-6
MAX_BM25_QUESTIONS = 50  # an exhaustive search takes seconds


class Plan(NamedTuple):
    paths: Sequence[Path]  # of real text
    questions: Sequence[str]  # if none, some are sampled from the text
    sizes: Sequence[int]
    max_real: int
    repeats: int
    keep: Path | None


class Timed(msgspec.Struct):
    seconds: Stats
    ratio: Stats  # to the smallest store's, in the same round
    peak_bytes: int


class Size(msgspec.Struct):
    chunks: int
    made_up: int  # how many of those are synthetic
    bytes: int
    recall_by_meaning: float  # at 10
    recall_by_words: float
    commands: dict[str, Timed]


class Scale(msgspec.Struct):
    questions: int
    sizes: list[Size]


def benchmark_scale(plan: Plan, overrides: Overrides, reporter: Reporter) -> Scale:
    if overrides.resolve().embedder == NO_EMBEDDER:
        raise UsageError("`bench scale` measures search by meaning: name an --embedder")
    with ExitStack() as stack:
        folder = plan.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        real = _real_chunks(folder / "real", plan, overrides, reporter)
        stores = _build(folder, real, plan.sizes, overrides, reporter)
        real_count = int((folder / REAL_COUNT_FILE).read_text())
        questions = plan.questions or _random_questions(real)
        timed = _time_commands(folder, stores, questions, plan.repeats, overrides, reporter)
        sizes = []
        for path, built, commands in zip(stores, plan.sizes, timed, strict=True):
            with Store.reading(path, reporter.warn) as store:
                recalls = (
                    recall_by_meaning(Session(store, overrides), questions),
                    recall_by_words(store, questions),
                )
                with store.transaction():
                    chunks = store.counted_chunks().total
                size = store.disk_bytes()[1]
            sizes.append(Size(chunks, max(0, built - real_count), size, *recalls, commands))
    return Scale(len(questions), sizes)


def _real_chunks(folder: Path, plan: Plan, overrides: Overrides, reporter: Reporter) -> list[str]:
    rules = Rules(text_field=overrides.resolve().text_field)
    bare = Overrides(
        {"embedder": NO_EMBEDDER, "codec": "int8"}, {**overrides.configured, **overrides.flags}
    )
    encode(folder, plan.paths, bare, reporter, Options(rules, max_state_bytes=0))
    with Store.reading(folder, reporter.warn) as store:
        return [text for _, text in store.vectors.missing(0, plan.max_real)]


def _build(
    folder: Path,
    real: Sequence[str],
    sizes: Sequence[int],
    overrides: Overrides,
    reporter: Reporter,
) -> list[Path]:
    """Each is a copy of the one before, with one more source. Any that are there are kept."""
    stores = [folder / f"store-{size}" for size in sizes]
    if all(map(Path.exists, stores)):
        return stores
    if any(folder.glob("part*")):
        raise InputError(f"{folder} holds other or unfinished stores: name an empty --keep")
    if len(real) < MIN_REAL_CHUNKS:
        reporter.warn(
            f"only {len(real):,} chunks are real, so recall says little: name a PATH with more text"
        )
    (folder / REAL_COUNT_FILE).write_text(str(len(real)))
    corpus, growing = SyntheticCorpus(real), folder / "growing"
    options = Options(max_state_bytes=STATE_BUDGET_BYTES, workers=corpus)
    for at, (before, size) in enumerate(zip([0, *sizes], sizes, strict=False)):
        corpus.write(part := folder / f"part{at}", size - before)
        encode(growing, [part], overrides, reporter, options)
        (shutil.move if size == sizes[-1] else shutil.copytree)(growing, stores[at])
    return stores


def _random_questions(real: Sequence[str]) -> list[str]:
    rng = Random(0)
    sampled = (text.split() for text in rng.choices(real, k=RANDOM_QUESTIONS))
    return [" ".join(rng.sample(words, min(len(words), QUESTION_WORDS))) for words in sampled]


def _time_commands(
    folder: Path,
    stores: Sequence[Path],
    questions: Sequence[str],
    repeats: int,
    overrides: Overrides,
    reporter: Reporter,
) -> list[dict[str, Timed]]:
    """The stores are interleaved. A first round, which fills the page cache, is not counted."""
    runs: dict[str, list[list[Run]]] = {}  # by command, round and store
    threads = ("--threads", overrides.resolve().threads)
    with reporter.task("measuring", repeats + 1, "rounds") as advance:
        for at in range(repeats + 1):
            question, note = questions[at % len(questions)], time.time_ns()
            (folder / f"part0/part0-0/{note}.txt").write_text(f"This is note {note}.\n")
            commands = {
                "add a file": ["encode"],
                "query": ["query", "--", question],
                "query, common words": ["query", "--", COMMON_WORDS],
                "query, narrow --path": ["query", "--path", NARROW_PATH, "--", question],
                "query, broad --path": ["query", "--path", BROAD_PATH, "--", question],
            }
            for name, (verb, *rest) in commands.items():
                costs = [run(*STATECACHE, verb, *threads, "--store", s, *rest) for s in stores]
                runs.setdefault(name, []).append(costs)
            advance(1)
    return [
        {name: _timed(rounds[1:], at) for name, rounds in runs.items()} for at in range(len(stores))
    ]


def _timed(rounds: Sequence[Sequence[Run]], at: int) -> Timed:
    seconds, peaks, _ = zip(*(costs[at] for costs in rounds), strict=True)
    ratios = [costs[at].seconds / costs[0].seconds for costs in rounds]
    return Timed(Stats.of(seconds), Stats.of(ratios), max(peaks))


def recall_by_meaning(session: Session, questions: Sequence[str]) -> float:
    assert session.embedder
    store, embedder = session.store, Embedder(session.embedder, session.settings.threads, bulk=True)
    vectors = np.stack([embedder.embed_question(question) for question in questions])
    best, recalls = np.empty((0, len(vectors)), np.float32), []
    with store.transaction():
        for page in store.vectors.pages(ALL_IDS):
            windows, ids = windows_of(page, embedder.dimensions)
            by_text = np.maximum.reduceat(windows @ vectors.T, np.unique(ids, return_index=True)[1])
            best = np.sort(np.concatenate([best, by_text]), axis=0)[-RECALL_AT:]
        for vector, exact in zip(vectors, best.T, strict=True):
            nearest = store.nearest.best(vector, SEARCH_LIMIT, None)[:RECALL_AT]
            found = store.nearest.cosines(vector, nearest)
            recalls.append(_recall([*found.values()], exact.tolist()))
    return float(np.mean(recalls))


def recall_by_words(store: Store, questions: Sequence[str]) -> float:
    recalls = []
    for question in questions[:MAX_BM25_QUESTIONS]:
        with store.transaction():
            bm25 = Bm25(store.catalog, question)
            if found := bm25.best(SEARCH_LIMIT, None):
                exact = bm25.exhaustive(SEARCH_LIMIT, None)
                scores = [exact.get(id, 0) for id in found][:RECALL_AT]
                recalls.append(_recall(scores, [*exact.values()][:RECALL_AT]))
    return float(np.mean(recalls or 1))  # where nothing matches, nothing is missed


def _recall(found: Sequence[float], best: Sequence[float]) -> float:
    """Both are exact scores. A tie with the last of the best counts."""
    return sum(score >= min(best) - TIE for score in found) / len(best)
