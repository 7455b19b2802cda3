"""Multiple-choice tasks.

In ARC's file format: OpenBookQA (Mihaylov et al., 2018), ARC (Clark et al., 2018) and CommonsenseQA
(Talmor et al., 2019). In their own: HellaSwag (Zellers et al., 2019), PIQA (Bisk et al., 2020),
SIQA (Sap et al., 2019) and WinoGrande (Sakaguchi et al., 2020).
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from msgspec import Struct, convert

from statecache.eval.records import Fields, Text, find, read_lines, read_records
from statecache.eval.tasks.task import (
    NO_RETRIEVAL,
    NO_TEMPLATE,
    PICASO,
    ChoiceRow,
    ChoiceTask,
    Dataset,
    Example,
    Option,
    RetrievalTask,
    Sampler,
    Task,
    multiple_choice,
)
from statecache.eval.tasks.wikitext import read_passages


class _Choice(Struct):
    text: Text
    label: str


class _Question(Struct):
    stem: Text
    choices: list[_Choice]


class _Official(Struct, rename="camel"):
    question: _Question
    answer_key: str


class OpenBookQA(RetrievalTask):
    passages: str = ""  # WikiText's file or folder, if it is not with the questions

    scoring = "choice"
    defaults = PICASO | {"compose": ["none", "concat", "picaso-r", "caso", "soup"]}

    def load(self, data: Path, sampler: Sampler) -> Dataset:
        path = find(data, "openbookqa", "test.jsonl", "test.jsonl.gz")
        examples = sampler.limited(read_records(path, parse_question))
        beside = data if data.is_dir() else data.parent
        return Dataset(examples, read_passages(Path(self.passages or beside)))


class Arc(ChoiceTask):
    part: Literal["easy", "challenge"] = "easy"

    def load(self, data: Path, sampler: Sampler) -> Dataset:
        official = f"ARC-{self.part.title()}"
        names = (f"{official}/{official}-Test.jsonl", f"{official}-Test.jsonl")
        path = find(data, "arc", *names, f"{self.part}_test.jsonl.gz")
        return Dataset(sampler.limited(read_records(path, parse_question)))


class CommonsenseQA(ChoiceTask):
    def load(self, data: Path, sampler: Sampler) -> Dataset:
        path = find(data, "commonsenseqa", "dev_rand_split.jsonl", "validation.jsonl.gz")
        return Dataset(sampler.limited(read_records(path, parse_question)))


def parse_question(fields: Fields) -> Example:
    if "answerKey" not in fields:
        return convert(fields, ChoiceRow).example()
    row = convert(fields, _Official)
    choices = row.question.choices
    label = [choice.label for choice in choices].index(row.answer_key)
    return multiple_choice(row.question.stem, [choice.text for choice in choices], label)


class _HellaSwagRow(Struct):
    activity_label: str
    ctx: Text
    endings: list[Text]
    label: int


class _PiqaRow(Struct):
    goal: Text
    sol1: Text
    sol2: Text


class _SiqaRow(Struct, rename="camel"):
    context: Text
    question: Text
    answer_a: Text
    answer_b: Text
    answer_c: Text


class _WinoGrandeRow(Struct):
    sentence: Text
    option1: Text
    option2: Text
    answer: int  # counts from 1


class HellaSwag(Task):
    scoring = "choice"
    defaults = NO_RETRIEVAL | NO_TEMPLATE | {"compose": "none"}

    def load(self, data: Path, sampler: Sampler) -> Dataset:
        def parse(fields: Fields) -> Example:
            if "ctx" not in fields:
                return convert(fields, ChoiceRow).example()
            row = convert(fields, _HellaSwagRow, strict=False)
            opening = _untagged(f"{row.activity_label}: {row.ctx}")
            return multiple_choice(opening, [*map(_untagged, row.endings)], row.label)

        path = find(data, "hellaswag", "hellaswag_val.jsonl", "validation_sample.jsonl.gz")
        return Dataset(sampler.limited(read_records(path, parse)))


class Piqa(ChoiceTask):
    def load(self, data: Path, sampler: Sampler) -> Dataset:
        path = find(data, "piqa", "valid.jsonl", "dev.jsonl", "validation.jsonl.gz")
        next_label = _label_reader(path, "0", "1")

        def parse(fields: Fields) -> Example:
            if "goal" not in fields:
                return convert(fields, ChoiceRow).example()
            row = convert(fields, _PiqaRow)
            return multiple_choice(row.goal, [row.sol1, row.sol2], next_label())

        return Dataset(sampler.limited(read_records(path, parse)))


class Siqa(ChoiceTask):
    def load(self, data: Path, sampler: Sampler) -> Dataset:
        path = find(data, "siqa", "dev.jsonl", "validation.jsonl.gz")
        next_label = _label_reader(path, "1", "2", "3")

        def parse(fields: Fields) -> Example:
            if "answerA" not in fields:
                return convert(fields, ChoiceRow).example()
            row = convert(fields, _SiqaRow)
            options = [row.answer_a, row.answer_b, row.answer_c]
            return multiple_choice(f"{row.context} {row.question}", options, next_label())

        return Dataset(sampler.limited(read_records(path, parse)))


class WinoGrande(Task):
    """Each option fills the blank, and what follows it is scored."""

    scoring = "choice"
    defaults = NO_RETRIEVAL | NO_TEMPLATE | {"compose": "none"}

    def load(self, data: Path, sampler: Sampler) -> Dataset:
        def parse(fields: Fields) -> Example:
            if "sentence" in fields:
                row = convert(fields, _WinoGrandeRow, strict=False)
                example = multiple_choice(row.sentence, [row.option1, row.option2], row.answer - 1)
            else:
                example = convert(fields, ChoiceRow).example()
            before, _, after = (part.strip() for part in example.question.partition("_"))
            if not after:
                raise ValueError("it has no _ with text after it")
            options = [Option(after, prefix=f" {option.text}") for option in example.options]
            return example._replace(question=before, options=options)

        path = find(data, "winogrande", "dev.jsonl", "validation.jsonl.gz")
        return Dataset(sampler.limited(read_records(path, parse)))


def _label_reader(path: Path, *labels: str) -> Callable[[], int]:
    """The labels of `path` are the lines of a file beside it, which is opened only if needed."""
    lines = read_lines(file := path.with_name(f"{path.stem}-labels.lst"))

    def next_label() -> int:
        if (label := next(lines, "").strip()) not in labels:
            raise ValueError(f"{file.name} has no {' or '.join(labels)} for it")
        return labels.index(label)

    return next_label


def _untagged(text: str) -> str:
    """The stories from wikiHow are marked up with [header], [title] and [step]."""
    return " ".join(re.sub(r"\[\w+\]", " ", text.replace(" [title]", ".")).split())
