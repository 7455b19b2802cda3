"""`eval squad`: encode every paragraph, then ask as a user would, with no hint of which one."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from random import Random
from statistics import fmean

import msgspec

from statecache.config import Choices, Values
from statecache.errors import InputError
from statecache.measure.datasets import Question, read_paragraphs
from statecache.measure.metrics import exact_match, f1
from statecache.pipeline.encode import encode
from statecache.pipeline.query import Answerer
from statecache.pipeline.setup import Setup
from statecache.progress import SILENT, Reporter
from statecache.store.store import Store

DEV_FILES = ("dev-v1.1.json", "dev.jsonl.gz", "squad/dev-v1.1.json", "squad/dev.jsonl.gz")


class Row(msgspec.Struct):
    compose: str
    k: int
    questions: int
    exact_match: float  # these three in percent
    f1: float
    recall: float  # of the question's own paragraph among the sources
    tokens_read: float


class Evaluation(msgspec.Struct):
    task: str
    data: str
    model: str
    paragraphs: int
    rows: list[Row]


def evaluate(
    data: Path,
    choices: Choices,
    variants: Sequence[Values],
    limit: int | None,
    seed: int,
    reporter: Reporter,
) -> Evaluation:
    """A row for each of `variants`, which are settings laid over `choices`."""
    file = _dev_file(data)
    paragraphs = list(read_paragraphs(file))
    questions = [(at, question) for at, p in enumerate(paragraphs) for question in p.qas]
    if not questions:
        raise InputError(f"{file} holds no question with an answer: check --data")
    if limit:
        questions = Random(seed).sample(questions, min(limit, len(questions)))

    with tempfile.TemporaryDirectory(prefix="statecache-eval-") as scratch:
        corpus, folder = Path(scratch, "paragraphs.jsonl"), Path(scratch, "store")
        lines = (json.dumps({"id": at, "text": p.context}) for at, p in enumerate(paragraphs))
        corpus.write_text("\n".join(lines))
        encode(folder, [corpus], choices, reporter)
        with Store.reading(folder, reporter.warn) as store:
            # As standing choices, options that suit only some rows are no error in the others.
            shared = {**choices.standing, **choices.flags}
            setups = (Setup(store, Choices(variant, shared)) for variant in variants)
            rows = [_score(setup, questions, reporter) for setup in setups]
            return Evaluation("squad", str(file), store.makeup().model.name, len(paragraphs), rows)


def _score(setup: Setup, questions: Sequence[tuple[int, Question]], reporter: Reporter) -> Row:
    answerer, settings = Answerer(setup, SILENT, many=True), setup.reader.settings
    results = []
    with reporter.task(
        f"{settings.compose}, k={settings.k}", len(questions), "questions"
    ) as advance:
        for paragraph, question in questions:
            answer = answerer.answer(question.question)
            results.append(
                (
                    100 * exact_match(answer.answer, question.accepted),
                    100 * f1(answer.answer, question.accepted),
                    100 * any(source.metadata == {"id": paragraph} for source in answer.sources),
                    answer.tokens.read,
                )
            )
            advance(1)
    means = map(fmean, zip(*results, strict=True))
    return Row(settings.compose, settings.k, len(questions), *means)


def _dev_file(data: Path) -> Path:
    if not data.is_dir():
        return data
    for name in DEV_FILES:
        if (data / name).is_file():
            return data / name
    raise InputError(f"{data} holds none of {', '.join(DEV_FILES)}: give --data the file itself")
