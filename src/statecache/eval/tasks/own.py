"""The user's own questions and answers. Their documents are in the user's store."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import UNSET, Meta, UnsetType

from statecache.answer import MAX_QUESTION_CHARS, Turn
from statecache.eval.metrics import first_word, has_answer, has_phrases, normalised
from statecache.eval.records import Fields, Text, read_records
from statecache.eval.tasks.task import Dataset, Example, RetrievalTask, Sampler
from statecache.store.chunks import Chunk

YES_NO, UNANSWERABLE = "yes-no", "unanswerable"  # the kinds that have rules of their own
EVIDENCE_CHARS = 60  # few enough that a chunk's end seldom cuts them

_Question = Annotated[str, Meta(pattern=r"\S", max_length=MAX_QUESTION_CHARS)]
_Answer = Text | int | float  # a year is easily written without its quotes


class _Passage(msgspec.Struct):
    text: Text


class _Row(msgspec.Struct):
    question: _Question
    history: list[Turn] | None = None
    first: _Question | None = None
    kind: str | None = None
    answer: _Answer | list[_Answer] | UnsetType | None = UNSET
    answers: list[_Answer] | UnsetType | None = UNSET
    must: list[_Answer | Annotated[list[_Answer], Meta(min_length=1)]] | UnsetType | None = UNSET
    evidence: str | list[str] | None = None
    passages: list[_Passage] | None = None
    path: str | None = None


class Own(RetrievalTask):
    scoring = "verdict"
    uses_user_store = may_decline = True

    history: bool = True  # without it, follow-ups are asked alone

    def load(self, data: Path, sampler: Sampler) -> Dataset:
        examples = sampler.limited(read_records(data, _parse))
        return Dataset(examples if self.history else [it.alone() for it in examples])

    def is_right(self, example: Example, reply: str) -> bool:
        if _wants_yes_or_no(example):
            return first_word(reply) in map(first_word, _phrases(example))
        if example.must:
            return has_phrases(reply, example.must)
        return has_answer(reply, example.answers)

    def is_gold(self, example: Example, chunk: Chunk) -> bool:
        """Without evidence, `gold` is a pattern of paths, and a chunk there must hold an answer."""
        text = normalised(chunk.text)
        if example.evidence:
            return any(start in text for start in example.evidence)
        holds_answer = any(normalised(phrase) in text for phrase in _phrases(example))
        return holds_answer and any(fnmatchcase(chunk.origin.path, it) for it in example.gold)

    def is_found(self, example: Example, chunks: Sequence[Chunk]) -> bool:
        """A question that needs several passages needs them all."""
        parts = [example._replace(evidence=[start]) for start in example.evidence] or [example]
        return all(any(self.is_gold(part, chunk) for chunk in chunks) for part in parts)


def _parse(fields: Fields) -> Example:
    row = msgspec.convert(fields, _Row)
    if row.kind != UNANSWERABLE and all(it is UNSET for it in (row.answer, row.answers, row.must)):
        raise ValueError('it has no "answer", "answers" or "must"')
    must = [_texts(phrases) for phrases in row.must or ()]
    answers = [] if must else _texts(row.answer) + _texts(row.answers)
    example = Example(
        row.question, answers, must=must, kind=row.kind, history=row.history or (), first=row.first
    )
    if not example.is_answerable:
        return example
    if row.kind == UNANSWERABLE:
        raise ValueError("it is unanswerable, yet has an answer")
    passages = _texts(row.evidence) + [passage.text for passage in row.passages or ()]
    starts = (normalised(" ".join(text.split())[:EVIDENCE_CHARS]) for text in passages)
    evidence = [*filter(None, starts)]
    if not evidence and _wants_yes_or_no(example):  # nothing tells its passage from others
        return example
    return example._replace(gold=[row.path or "*"], evidence=evidence)


def _texts(value: object) -> list[str]:
    listed = value if isinstance(value, list) else [value]
    return [str(each) for each in listed if each not in (None, UNSET)]


def _phrases(example: Example) -> list[str]:
    return [*example.answers, *(phrase for phrases in example.must for phrase in phrases)]


def _wants_yes_or_no(example: Example) -> bool:
    answers = {normalised(answer).rstrip(".") for answer in example.answers}
    return example.kind == YES_NO or answers in ({"yes"}, {"no"})
