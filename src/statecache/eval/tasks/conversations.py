"""Follow-ups, each asked after the reference turns of its dialogue.

doc2dial (Feng et al., 2020), QuAC (Choi et al., 2018) and MTRAG (Katsis et al., 2025).
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import msgspec

from statecache.answer import Turn
from statecache.eval.records import Text, find, read_rows
from statecache.eval.tasks.task import Dataset, Example, RetrievalTask, Sampler, Task
from statecache.store.chunks import Chunk

ANSWER_CHARS = 40  # of a span's start, which tell its chunk from the page's others


class _Question(msgspec.Struct):
    question: str
    answers: list[str]
    history: list[Turn] = []


class _Page(msgspec.Struct):
    context: Text
    qas: list[_Question]


class _Paragraph(msgspec.Struct):
    text: Text


class _Passages(_Question):
    paragraphs: list[_Paragraph] = []


class Doc2Dial(RetrievalTask):
    """With retrieval over all the pages."""

    history: bool = True  # without it, follow-ups are asked alone

    def load(self, data: Path, sampler: Sampler) -> Dataset:
        pages = [*read_rows(_dev_file(data, "doc2dial"), _Page)]
        examples = (_example(it, gold=[page.context]) for page in pages for it in page.qas)
        return Dataset(_follow_ups(examples, sampler, self.history), [it.context for it in pages])

    def is_gold(self, example: Example, chunk: Chunk) -> bool:
        holds_answer = any(answer[:ANSWER_CHARS] in chunk.text for answer in example.answers)
        return holds_answer and super().is_gold(example, chunk)


class Quac(Task):
    """Given its section, as published: a dialogue need never name what it is about."""

    history: bool = True  # without it, follow-ups are asked alone

    may_decline = True

    def load(self, data: Path, sampler: Sampler) -> Dataset:
        pages = read_rows(_dev_file(data, "quac"), _Page)
        examples = (_example(it, pool=[page.context]) for page in pages for it in page.qas)
        return Dataset(_follow_ups(examples, sampler, self.history))


class Mtrag(RetrievalTask):
    """With retrieval over the passages of all the turns."""

    history: bool = True  # without it, follow-ups are asked alone

    may_decline = True

    def load(self, data: Path, sampler: Sampler) -> Dataset:
        rows = [*read_rows(_dev_file(data, "mtrag"), _Passages)]
        passages = [[paragraph.text for paragraph in row.paragraphs] for row in rows]
        examples = (_example(row, gold=own) for row, own in zip(rows, passages, strict=True))
        return Dataset(_follow_ups(examples, sampler, self.history), [*chain(*passages)])


def _dev_file(data: Path, folder: str) -> Path:
    return find(data, folder, "dev.jsonl", "dev.jsonl.gz")


def _example(asked: _Question, gold: Sequence[str] = (), pool: Sequence[str] = ()) -> Example:
    return Example(asked.question, asked.answers, gold, pool, history=asked.history)


def _follow_ups(examples: Iterable[Example], sampler: Sampler, with_history: bool) -> list[Example]:
    """A dialogue's first turn is none."""
    chosen = sampler.limited(it for it in examples if it.history and it.question.strip())
    return chosen if with_history else [example.alone() for example in chosen]
