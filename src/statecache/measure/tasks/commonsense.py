"""Sets with no context, on which PICASO checks that tuning has not harmed the model.

HellaSwag (Zellers et al., 2019), PIQA (Bisk et al., 2020), WinoGrande (Sakaguchi et al., 2020).
"""

import re
from pathlib import Path

import msgspec

from statecache.measure.records import Fields, Text, find, read_lines, read_records
from statecache.measure.tasks.task import (
    GIVEN,
    VERBATIM,
    ChoiceRow,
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


class Piqa(Task):
    scoring = "choice"
    defaults = GIVEN | {"compose": "none"}

    def load(self, data: Path, draw: Draw) -> Exam:
        path = find(data, "piqa", "valid.jsonl", "dev.jsonl", "validation.jsonl.gz")
        labels = read_lines(path.with_name(f"{path.stem}-labels.lst"))  # opened when first read

        def parse(fields: Fields) -> Example:
            if "goal" not in fields:
                return msgspec.convert(fields, ChoiceRow).example()
            row = msgspec.convert(fields, _Goal)
            if (label := next(labels, "").strip()) not in ("0", "1"):
                raise ValueError(f"{path.stem}-labels.lst has no 0 or 1 for it")
            return multiple_choice(row.goal, [row.sol1, row.sol2], int(label))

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
