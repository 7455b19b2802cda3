"""Multiple choice with no context.

HellaSwag (Zellers et al., 2019), PIQA (Bisk et al., 2020), SIQA (Sap et al., 2019) and
WinoGrande (Sakaguchi et al., 2020).
"""

import re
from pathlib import Path

import msgspec

from statecache.eval.records import Fields, Text, find, read_lines, read_records
from statecache.eval.tasks.task import (
    GIVEN,
    VERBATIM,
    ChoiceRow,
    ChoiceTask,
    Draw,
    Exam,
    Example,
    Option,
    Task,
    multiple_choice,
)


class _Story(msgspec.Struct):
    activity_label: str
    ctx: Text
    endings: list[Text]
    label: int


class _Goal(msgspec.Struct):
    goal: Text
    sol1: Text
    sol2: Text


class _Situation(msgspec.Struct, rename="camel"):
    context: Text
    question: Text
    answer_a: Text
    answer_b: Text
    answer_c: Text


class _Labels:
    """Of the rows in `path`, one on each line of a file beside it, which is opened when needed."""

    def __init__(self, path: Path, digits: str) -> None:
        self._path, self._digits = path.with_name(f"{path.stem}-labels.lst"), [*digits]
        self._lines = read_lines(self._path)

    def take(self) -> int:
        if (label := next(self._lines, "").strip()) not in self._digits:
            raise ValueError(f"{self._path.name} has no {' or '.join(self._digits)} for it")
        return self._digits.index(label)


class _Schema(msgspec.Struct):
    sentence: Text
    option1: Text
    option2: Text
    answer: int  # counts from 1


class HellaSwag(Task):
    scoring = "choice"
    defaults = GIVEN | VERBATIM | {"compose": "none"}

    def load(self, data: Path, draw: Draw) -> Exam:
        def parse(fields: Fields) -> Example:
            if "ctx" not in fields:
                return msgspec.convert(fields, ChoiceRow).example()
            row = msgspec.convert(fields, _Story, strict=False)
            opening = _untagged(f"{row.activity_label}: {row.ctx}")
            return multiple_choice(opening, [*map(_untagged, row.endings)], row.label)

        path = find(data, "hellaswag", "hellaswag_val.jsonl", "validation_sample.jsonl.gz")
        return Exam(draw.limited(read_records(path, parse)))


class Piqa(ChoiceTask):
    def load(self, data: Path, draw: Draw) -> Exam:
        path = find(data, "piqa", "valid.jsonl", "dev.jsonl", "validation.jsonl.gz")
        labels = _Labels(path, "01")

        def parse(fields: Fields) -> Example:
            if "goal" not in fields:
                return msgspec.convert(fields, ChoiceRow).example()
            row = msgspec.convert(fields, _Goal)
            return multiple_choice(row.goal, [row.sol1, row.sol2], labels.take())

        return Exam(draw.limited(read_records(path, parse)))


class Siqa(ChoiceTask):
    def load(self, data: Path, draw: Draw) -> Exam:
        path = find(data, "siqa", "dev.jsonl", "validation.jsonl.gz")
        labels = _Labels(path, "123")

        def parse(fields: Fields) -> Example:
            if "answerA" not in fields:
                return msgspec.convert(fields, ChoiceRow).example()
            row = msgspec.convert(fields, _Situation)
            options = [row.answer_a, row.answer_b, row.answer_c]
            return multiple_choice(f"{row.context} {row.question}", options, labels.take())

        return Exam(draw.limited(read_records(path, parse)))


class WinoGrande(Task):
    """Each option fills the blank, and what follows it is scored."""

    scoring = "choice"
    defaults = GIVEN | VERBATIM | {"compose": "none"}

    def load(self, data: Path, draw: Draw) -> Exam:
        def parse(fields: Fields) -> Example:
            if "sentence" in fields:
                row = msgspec.convert(fields, _Schema, strict=False)
                asked = multiple_choice(row.sentence, [row.option1, row.option2], row.answer - 1)
            else:
                asked = msgspec.convert(fields, ChoiceRow).example()
            before, _, after = (part.strip() for part in asked.question.partition("_"))
            if not after:
                raise ValueError("it has no _ with text after it")
            options = [Option(after, lead=f" {option.text}") for option in asked.options]
            return asked._replace(question=before, options=options)

        path = find(data, "winogrande", "dev.jsonl", "validation.jsonl.gz")
        return Exam(draw.limited(read_records(path, parse)))


def _untagged(text: str) -> str:
    """The stories from wikiHow are marked up with [header], [title] and [step]."""
    return " ".join(re.sub(r"\[\w+\]", " ", text.replace(" [title]", ".")).split())
