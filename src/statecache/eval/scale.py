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

from statecache.corpus.patterns import Rules
from statecache.errors import InputError, UsageError
from statecache.eval.made_up import MadeUp
from statecache.eval.recall import recall_by_meaning, recall_by_words
from statecache.eval.timing import STATECACHE, Cost, Sample, cost_of
from statecache.ingest.encode import encode
from statecache.ingest.options import Options
from statecache.progress import Reporter
from statecache.session import Session
from statecache.settings import NO_EMBEDDER, Overrides
from statecache.store.store import Store

STATE_BUDGET_BYTES = 20_000_000
LEAST_REAL_CHUNKS = 1000
REAL_COUNT_FILE = "real-chunks"
DRAWN_QUESTIONS, QUESTION_WORDS = 200, 10
COMMON_WORDS = "What was one of the first that they used in it, and is it also known for this?"
NARROW_PATH, BROAD_PATH = "part0-0/?.jsonl", "*[02468].jsonl"  # ten files, and half of them


class Plan(NamedTuple):
    paths: Sequence[Path]  # of real text
    questions: Sequence[str]  # if none, some are drawn from the text
    sizes: Sequence[int]
    most_real: int
    repeats: int
    keep: Path | None


class Timed(msgspec.Struct):
    seconds: Sample
    ratio: Sample  # to the smallest store's, in the same round
    peak_bytes: int


class Size(msgspec.Struct):
    chunks: int
    made_up: int  # of those, in text and vector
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
        questions = plan.questions or _drawn_questions(real)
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
        {"embedder": NO_EMBEDDER, "codec": "int8"}, {**overrides.standing, **overrides.flags}
    )
    encode(folder, plan.paths, bare, reporter, Options(rules, max_state_bytes=0))
    with Store.reading(folder, reporter.warn) as store:
        return [text for _, text in store.vectors.missing(0, plan.most_real)]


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
    if len(real) < LEAST_REAL_CHUNKS:
        reporter.warn(
            f"only {len(real):,} chunks are real, so recall says little: name a PATH with more text"
        )
    (folder / REAL_COUNT_FILE).write_text(str(len(real)))
    corpus, growing = MadeUp(real), folder / "growing"
    run = Options(max_state_bytes=STATE_BUDGET_BYTES, workers=corpus)
    for at, (before, size) in enumerate(zip([0, *sizes], sizes, strict=False)):
        corpus.write(part := folder / f"part{at}", size - before)
        encode(growing, [part], overrides, reporter, run)
        (shutil.move if size == sizes[-1] else shutil.copytree)(growing, stores[at])
    return stores


def _drawn_questions(real: Sequence[str]) -> list[str]:
    rng = Random(0)
    drawn = (text.split() for text in rng.choices(real, k=DRAWN_QUESTIONS))
    return [" ".join(rng.sample(words, min(len(words), QUESTION_WORDS))) for words in drawn]


def _time_commands(
    folder: Path,
    stores: Sequence[Path],
    questions: Sequence[str],
    repeats: int,
    overrides: Overrides,
    reporter: Reporter,
) -> list[dict[str, Timed]]:
    """The stores take turns. A first round, which fills the page cache, is not counted."""
    runs: dict[str, list[list[Cost]]] = {}  # by command, round and store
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
                costs = [cost_of(*STATECACHE, verb, *threads, "--store", s, *rest) for s in stores]
                runs.setdefault(name, []).append(costs)
            advance(1)
    return [
        {name: _timed(rounds[1:], at) for name, rounds in runs.items()} for at in range(len(stores))
    ]


def _timed(rounds: Sequence[Sequence[Cost]], at: int) -> Timed:
    seconds, peaks = zip(*(costs[at] for costs in rounds), strict=True)
    ratios = [costs[at].seconds / costs[0].seconds for costs in rounds]
    return Timed(Sample.of(seconds), Sample.of(ratios), max(peaks))
