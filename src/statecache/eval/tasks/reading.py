"""Reading comprehension, as in the paper on document souping.

HotpotQA (Yang et al., 2018), QuALITY (Pang et al., 2022) and RACE (Lai et al., 2017).
"""

import re
from collections.abc import Iterable
from pathlib import Path
from string import ascii_uppercase
from typing import Annotated

from msgspec import Meta, Struct, convert

from statecache.eval.records import Fields, Text, find, read_records
from statecache.eval.tasks.task import (
    SOUPING,
    ChoiceRow,
    Count,
    Dataset,
    Example,
    Positive,
    Sampler,
    Task,
    multiple_choice,
    segments,
)

_Article = tuple[str, list[Example]]  # a text, and the questions about it


class HotpotQA(Task):
    """Two gold documents, then the question's own distractors, then other questions'."""

    documents: Annotated[int, Meta(ge=2)] = 10  # for a question, with its two gold ones
    keep: Count = 0  # only so many of them, the best by search; 0 keeps all

    defaults = SOUPING | {"documents": [2, 5, 10, 32, 256]}

    def load(self, data: Path, sampler: Sampler) -> Dataset:
        path = find(data, "hotpotqa", "hotpot_dev_distractor_v1.json", "dev_sample.jsonl.gz")
        examples = list(read_records(path, _parse_hotpot))
        corpus = list(dict.fromkeys(text for example in examples for text in example.pool))

        def pooled(example: Example) -> Example:
            own = [*dict.fromkeys([*example.gold, *example.pool])]
            pool = own[: max(self.documents, len(example.gold))]
            pool += sampler.distractors(corpus, max(0, self.documents - len(pool)), but=own)
            return example._replace(pool=sampler.shuffled(pool))

        return Dataset([*map(pooled, sampler.limited(examples))], corpus)

    def most_chunks(self) -> int | None:
        return self.keep or None

    def normalised(self, answer: str) -> str:
        """A reader follows a yes or a no with its evidence."""
        return re.sub(r"^(Yes|No)\. .*", r"\1", answer, flags=re.DOTALL)


class Quality(Task):
    segments: Positive = 8  # the chunks that a text is cut into

    scoring = "choice"
    defaults = SOUPING | {"segments": [1, 4, 16, 64]}

    def load(self, data: Path, sampler: Sampler) -> Dataset:
        path = find(data, "quality", "QuALITY.v1.0.1.htmlstripped.dev", "sample.jsonl.gz")
        return _segmented(read_records(path, _parse_quality), self.segments, sampler)


class Race(Task):
    segments: Positive = 4  # the chunks that a text is cut into

    scoring = "choice"
    defaults = SOUPING | {"segments": [1, 2, 4, 8]}

    def load(self, data: Path, sampler: Sampler) -> Dataset:
        """Each article has a file of its own, under test/middle or test/high."""
        found = find(data, "RACE", "test")
        paths = sorted(found.rglob("*.txt")) if found.is_dir() else [found]
        articles = (article for path in paths for article in read_records(path, _parse_race))
        return _segmented(articles, self.segments, sampler)


def _segmented(articles: Iterable[_Article], count: int, sampler: Sampler) -> Dataset:
    pools = ((segments(text.split(), count), questions) for text, questions in articles)
    examples = (each._replace(pool=pool) for pool, questions in pools for each in questions)
    return Dataset(sampler.limited(examples))


class _Paragraph(Struct):
    title: str
    text: str
    gold: bool


class _FlatHotpot(Struct):
    question: Text
    answers: Annotated[list[str], Meta(min_length=1)]
    paragraphs: list[_Paragraph]


class _Hotpot(Struct):
    question: Text
    answer: str
    supporting_facts: list[tuple[str, int]]
    context: list[tuple[str, list[str]]]

    def flat(self) -> _FlatHotpot:
        gold = {title for title, _ in self.supporting_facts}
        paragraphs = [_Paragraph(t, "".join(sentences), t in gold) for t, sentences in self.context]
        return _FlatHotpot(self.question, [self.answer], paragraphs)


def _parse_hotpot(fields: Fields) -> Example:
    row = convert(fields, _Hotpot).flat() if "context" in fields else convert(fields, _FlatHotpot)
    is_gold = {f"{each.title}: {each.text}": each.gold for each in row.paragraphs}
    return Example(row.question, row.answers, gold=[*filter(is_gold.get, is_gold)], pool=[*is_gold])


class _FlatQuality(Struct):
    context: Text
    questions: list[ChoiceRow]


class _QualityQuestion(Struct):
    question: Text
    options: list[Text]
    gold_label: int  # counts from 1


class _Quality(Struct):
    article: Text
    questions: list[_QualityQuestion]


def _parse_quality(fields: Fields) -> _Article:
    if "article" not in fields:
        flat = convert(fields, _FlatQuality)
        return flat.context, [question.example() for question in flat.questions]
    row = convert(fields, _Quality)
    examples = [multiple_choice(q.question, q.options, q.gold_label - 1) for q in row.questions]
    return row.article, examples


class _Race(Struct):
    article: Text
    questions: list[Text]
    options: list[list[str]]
    answers: list[str]


def _parse_race(fields: Fields) -> _Article:
    row = convert(fields, _Race)
    questions = zip(row.questions, row.options, map(ascii_uppercase.find, row.answers), strict=True)
    return row.article, [multiple_choice(*question) for question in questions]
