"""Multiple choice on one text, cut into segments.

QuALITY (Pang et al., 2022) and RACE (Lai et al., 2017).
"""

from collections.abc import Iterable
from pathlib import Path
from string import ascii_uppercase

import msgspec

from statecache.eval.records import Fields, Text, find, read_records
from statecache.eval.tasks.task import (
    SOUPING,
    ChoiceRow,
    Draw,
    Exam,
    Example,
    Positive,
    Task,
    multiple_choice,
    segments,
)

_Reading = tuple[str, list[Example]]  # a text, and the questions about it


class _Story(msgspec.Struct):
    context: Text
    questions: list[ChoiceRow]


class _OfficialQuestion(msgspec.Struct):
    question: Text
    options: list[Text]
    gold_label: int  # counts from 1


class _OfficialStory(msgspec.Struct):
    article: Text
    questions: list[_OfficialQuestion]


class _RacePaper(msgspec.Struct):
    article: Text
    questions: list[Text]
    options: list[list[str]]
    answers: list[str]


class Quality(Task):
    segments: Positive = 8

    scoring = "choice"
    defaults = SOUPING | {"segments": [1, 4, 16, 64]}

    def load(self, data: Path, draw: Draw) -> Exam:
        path = find(data, "quality", "QuALITY.v1.0.1.htmlstripped.dev", "sample.jsonl.gz")
        return _exam(read_records(path, _parse_quality), self.segments, draw)


class Race(Task):
    segments: Positive = 4

    scoring = "choice"
    defaults = SOUPING | {"segments": [1, 2, 4, 8]}

    def load(self, data: Path, draw: Draw) -> Exam:
        """Each text has a file of its own, under test/middle or test/high."""
        found = find(data, "RACE", "test")
        paths = sorted(found.rglob("*.txt")) if found.is_dir() else [found]
        readings = (reading for path in paths for reading in read_records(path, _parse_race))
        return _exam(readings, self.segments, draw)


def _exam(readings: Iterable[_Reading], count: int, draw: Draw) -> Exam:
    pooled = ((segments(text.split(), count), asked) for text, asked in readings)
    return Exam(draw.limited(each._replace(pool=pool) for pool, asked in pooled for each in asked))


def _parse_quality(fields: Fields) -> _Reading:
    if "article" not in fields:
        story = msgspec.convert(fields, _Story)
        return story.context, [row.example() for row in story.questions]
    official = msgspec.convert(fields, _OfficialStory)
    asked = [multiple_choice(q.question, q.options, q.gold_label - 1) for q in official.questions]
    return official.article, asked


def _parse_race(fields: Fields) -> _Reading:
    paper = msgspec.convert(fields, _RacePaper)
    rights = map(ascii_uppercase.find, paper.answers)
    rows = zip(paper.questions, paper.options, rights, strict=True)
    return paper.article, [multiple_choice(*row) for row in rows]
