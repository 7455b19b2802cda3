"""Multiple choice in ARC's file format.

OpenBookQA (Mihaylov et al., 2018), ARC (Clark et al., 2018), CommonsenseQA (Talmor et al., 2019).
"""

from pathlib import Path
from typing import Literal

import msgspec

from statecache.eval.records import Fields, Text, find, read_records
from statecache.eval.tasks.task import (
    PICASO,
    ChoiceRow,
    ChoiceTask,
    Dataset,
    Example,
    RetrievalTask,
    Sampler,
    multiple_choice,
)
from statecache.eval.tasks.wikitext import read_passages


class _Choice(msgspec.Struct):
    text: Text
    label: str


class _Question(msgspec.Struct):
    stem: Text
    choices: list[_Choice]


class _Official(msgspec.Struct, rename="camel"):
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
        return msgspec.convert(fields, ChoiceRow).example()
    row = msgspec.convert(fields, _Official)
    choices = row.question.choices
    label = [choice.label for choice in choices].index(row.answer_key)
    return multiple_choice(row.question.stem, [choice.text for choice in choices], label)
