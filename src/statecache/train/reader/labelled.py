"""Questions with their evidence: from a manual's questions.jsonl, or made from a data set."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import msgspec

from statecache.answer import Turn
from statecache.cache import cache_folder
from statecache.eval.records import Fields, Text, read_records
from statecache.eval.tasks.wikitext import halves, passages_in
from statecache.files import digest, write_files
from statecache.train.recipe import ReaderSource

YES_NO = ("yes", "no")


class Passage(msgspec.Struct):
    file: str  # in a data set, the line of the document
    text: str
    start: int | None = None  # counting no white space


class Labelled(msgspec.Struct):
    """A row of a manual's questions.jsonl. It has no passages if nothing answers it."""

    question: Text
    passages: list[Passage]
    answer: str | None = None  # a short span, yes or no; else the passages are the answer
    must: list[list[str]] = []
    history: list[Turn] = []
    continuation: str = ""  # PICASO's task: `question` is half a passage, and this is the rest

    @property
    def form(self) -> str:
        return "yes-no" if self.answer in YES_NO else "span" if self.answer else "passage"


class _Question(msgspec.Struct):
    question: str = ""
    answers: list[str] = []
    answer_start: int | None = None
    history: list[Turn] = []


class _Paragraph(msgspec.Struct):
    text: str
    title: str = ""
    gold: bool = True


class _Row(_Question):
    """Questions on a context, as in SQuAD; one with its paragraphs, as in HotpotQA; or prose."""

    title: str = ""
    context: str = ""
    text: str = ""
    qas: list[_Question] = []
    paragraphs: list[_Paragraph] = []


def read_data_set(path: Path, source: ReaderSource) -> tuple[Path, list[Labelled]]:
    """A file of its documents, which `encode` can read, and the questions on them."""
    rows = read_records(path, _parse)
    is_prose = source.form == "continuation"
    documents, labelled = (_continuations if is_prose else _questions)(rows, source)
    lines = [
        json.dumps({"title": it.title.replace("_", " "), "text": it.text}) + "\n"
        for it in documents
    ]
    folder = cache_folder() / "training" / digest(lines)
    if not (written := folder / "documents.jsonl").exists():
        write_files(folder, {written.name: "".join(lines).encode()})
    return written, labelled


def without_spaces(text: str) -> str:
    return "".join(text.split())


def _parse(fields: Fields) -> _Row:
    row = msgspec.convert(fields, _Row)
    if row.paragraphs:
        row.qas = [row]
    else:
        row.paragraphs = [_Paragraph(row.context or row.text, row.title)]
    if not all(paragraph.text.strip() for paragraph in row.paragraphs):
        raise ValueError("it has no context, text or paragraphs")
    return row


def _continuations(
    rows: Iterator[_Row], source: ReaderSource
) -> tuple[list[_Paragraph], list[Labelled]]:
    lines = (line for row in rows for it in row.paragraphs for line in it.text.split("\n"))
    pairs = [*map(halves, islice(passages_in(lines), source.limit))]
    labelled = [Labelled(first, [], continuation=second) for first, second in pairs]
    return [*map(_Paragraph, chain(*pairs))], labelled


def _questions(
    rows: Iterator[_Row], source: ReaderSource
) -> tuple[list[_Paragraph], list[Labelled]]:
    documents, labelled = list[_Paragraph](), list[Labelled]()
    for row in islice(rows, source.limit):
        gold = [it for it in row.paragraphs if it.gold]
        by_line = {str(line): it.text for line, it in enumerate(gold, len(documents) + 1)}
        documents += gold + [it for it in row.paragraphs if not it.gold][: source.distractors]
        labelled += filter(None, (_label(asked, by_line, source.form) for asked in row.qas))
    return documents, labelled


def _label(asked: _Question, gold: dict[str, str], form: str) -> Labelled | None:
    """None for what is not worth learning, such as a turn of a dialogue that asks nothing."""
    question, history = asked.question.strip(), asked.history[-1:]
    if not question or (history and not question.endswith("?")):
        return None
    if not asked.answers:
        return Labelled(question, [], history=history)
    if (answer := asked.answers[0]) in YES_NO and asked.answer_start is None:
        # No evidence is given, so it is guessed.
        guessed = [
            Passage(line, _nearest(question, re.split(r"(?<=[.!?]) +(?=[A-Z])", text)))
            for line, text in gold.items()
        ]
        return Labelled(question, guessed, answer, history=history)
    evidence = [
        Passage(line, answer, len(without_spaces(text[: asked.answer_start or 0])))
        for line, text in gold.items()
        if answer in text
    ]
    span = answer if form == "span" else None
    return Labelled(question, evidence, span, history=history) if evidence else None


def _nearest(question: str, sentences: Sequence[str]) -> str:
    words = {*re.findall(r"\w+", question.lower())}
    return max(sentences, key=lambda it: len(words & {*re.findall(r"\w+", it.lower())}))
