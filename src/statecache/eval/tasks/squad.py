"""Reading SQuAD (Rajpurkar et al., 2016) and SQuADShifts (Miller et al., 2020), and their tasks."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from statecache.corpus.chunker import chunk_spans
from statecache.eval.records import Fields, Text, find, read_records
from statecache.eval.tasks.task import (
    NO_RETRIEVAL,
    WEIGHTED_SOUPING,
    Count,
    Dataset,
    Example,
    Positive,
    RetrievalTask,
    Sampler,
    Task,
    multiple_choice,
)
from statecache.store.chunks import Chunk

Shifted = Literal["reddit", "amazon", "nyt", "new_wiki"]


class Answer(msgspec.Struct):
    text: str
    answer_start: int


class Question(msgspec.Struct):
    question: Text
    answers: list[str | Answer]  # the official files place each answer, the flat form the first
    answer_start: int = -1
    id: str | int | None = None

    @property
    def accepted(self) -> list[str]:
        return [answer if isinstance(answer, str) else answer.text for answer in self.answers]

    def span(self, context: str) -> tuple[int, int] | None:
        """Where the first answer lies in `context`, if it does."""
        first, text = self.answers[0], self.accepted[0]
        start = self.answer_start if isinstance(first, str) else first.answer_start
        if start < 0 or not context.startswith(text, start):
            start = context.find(text)
        return (start, start + len(text)) if start >= 0 else None


class Paragraph(msgspec.Struct):
    context: str = ""
    qas: list[Question] = []
    title: str = ""


class _Article(msgspec.Struct):
    paragraphs: list[Paragraph]
    title: str = ""


class _Row(Paragraph):
    text: str = ""  # a row of plain prose
    data: list[_Article] = []  # a whole official file


def read_paragraphs(path: Path) -> Iterator[Paragraph]:
    """Read SQuAD's official JSON, or JSON Lines of paragraphs or of `text`; gzipped or not.

    Questions without an answer, as SQuAD 2.0 has them, are left out.
    """
    for row in read_records(path, _parse):
        articles = row.data or [_Article([Paragraph(row.context or row.text, row.qas)], row.title)]
        for article in articles:
            for paragraph in article.paragraphs:
                answerable = [question for question in paragraph.qas if question.answers]
                yield Paragraph(paragraph.context, answerable, article.title)


def _parse(fields: Fields) -> _Row:
    row = msgspec.convert(fields, _Row)
    if not (row.context or row.text or row.data):
        raise ValueError("it has no context, text or data")
    return row


class ParagraphTask(RetrievalTask):
    """Asked as a user would ask: with no hint of the paragraph."""

    gold_only: bool = False  # no retrieval: the one chunk that holds the answer
    search_only: bool = False  # no states and no answer: whether the gold chunk is found

    def is_gold(self, example: Example, chunk: Chunk) -> bool:
        holds_answer = any(answer in chunk.text for answer in example.answers)
        return holds_answer and super().is_gold(example, chunk)

    def has_oracle_retrieval(self) -> bool:
        return self.gold_only

    def is_search_only(self) -> bool:
        return self.search_only


class Squad(ParagraphTask):
    domain: Literal["wikipedia", Shifted] = "wikipedia"  # the others are SQuADShifts'
    casual: bool = False  # in lower case, with no question mark

    def load(self, data: Path, sampler: Sampler) -> Dataset:
        examples, corpus = [], []
        for paragraph in read_paragraphs(find_squad(data, self.domain)):
            corpus.append(paragraph.context)
            for qa in paragraph.qas:
                question = qa.question.lower().rstrip("? ") if self.casual else qa.question
                examples.append(Example(question, qa.accepted, gold=[paragraph.context]))
        return Dataset(sampler.limited(examples), corpus)


class Distractors(Task):
    """A question's gold passage among random others."""

    distractors: Count = 4  # random passages beside the gold one
    place: Literal["random", "first", "middle", "last"] = "random"  # of the gold passage
    words: Positive = 80  # the most in a passage

    defaults = WEIGHTED_SOUPING | {"distractors": [0, 1, 3, 7, 31, 127]}

    def load(self, data: Path, sampler: Sampler) -> Dataset:
        examples, corpus, _ = _read_passages(self.file(data), self.words)

        def pooled(example: Example) -> Example:
            count = self.distractors
            pool = sampler.distractors(corpus, count, but=example.excluded)
            places = {"random": sampler.randint(0, count), "first": 0, "middle": count // 2}
            pool.insert(places.get(self.place, count), example.gold[0])
            return example._replace(pool=pool)

        return Dataset([*map(pooled, sampler.limited(examples))], corpus)

    def file(self, data: Path) -> Path:
        return find_squad(data)


class SquadShifts(Distractors):
    domain: Shifted = "reddit"

    def file(self, data: Path) -> Path:
        return find_squad(data, self.domain)


class Attribution(Distractors):
    scoring = "attribution"
    defaults = NO_RETRIEVAL | {"compose": ["concat", "picaso-r", "caso", "soup"]}


class Conflict(Task):
    """Two dated records of one passage, which differ in the number that is asked for.

    Either may have the true number, so a model gains nothing by knowing it.
    """

    newer: Literal["last", "first"] = "last"  # the newer record's place in the order
    distractors: Count = 0  # between the two records
    words: Positive = 80  # the most in a passage

    scoring = "choice"
    defaults = WEIGHTED_SOUPING

    def load(self, data: Path, sampler: Sampler) -> Dataset:
        examples, corpus, _ = _read_passages(find_squad(data), self.words)
        numeric = sampler.limited(filter(_asks_for_number, examples))
        conflicts = [_conflict(example, sampler) for example in numeric]

        def pooled(example: Example) -> Example:
            older, newer = example.pool
            pool = [older, *sampler.distractors(corpus, self.distractors, example.excluded), newer]
            return example._replace(pool=pool if self.newer == "last" else pool[::-1])

        return Dataset([*map(pooled, conflicts)])


def find_squad(data: Path, domain: str = "wikipedia") -> Path:
    if domain == "wikipedia":
        return find(data, "squad", "dev-v1.1.json", "dev.jsonl.gz")
    official = "amazon_reviews" if domain == "amazon" else domain
    return find(data, "squadshifts", f"{official}_v1.0.json", f"{domain}.jsonl.gz")


def _read_passages(path: Path, words: int) -> Dataset:
    """Paragraphs cut at sentence ends. The rest of a question's own paragraph is `excluded`."""
    examples, corpus = [], []
    for paragraph in read_paragraphs(path):
        text = paragraph.context
        spans = list(chunk_spans(text, words, lambda piece: len(piece.split())))
        passages = [text[start:end] for start, end in spans]
        corpus += passages
        for qa in paragraph.qas:
            first, last = qa.span(text) or (-1, -1)
            if gold := [text[start:end] for start, end in spans if start <= first and last <= end]:
                examples.append(Example(qa.question, qa.accepted, gold, excluded=passages))
    return Dataset(examples, list(dict.fromkeys(corpus)))


def _asks_for_number(example: Example) -> bool:
    answer = example.answers[0]
    return answer.isdecimal() and bool(re.search(rf"\b{answer}\b", example.gold[0]))


def _conflict(example: Example, sampler: Sampler) -> Example:
    true = example.answers[0]
    false = true[:-1] + str((int(true[-1]) + sampler.randint(1, 9)) % 10)
    numbers, label = sampler.shuffled([true, false]), sampler.randrange(2)
    texts = [re.sub(rf"\b{true}\b", number, example.gold[0]) for number in numbers]
    older, newer = f"Record of 2019: {texts[1 - label]}", f"Record of 2024: {texts[label]}"
    choice = multiple_choice(f"By the newest record: {example.question}", numbers, label)
    return choice._replace(gold=[newer], pool=[older, newer], excluded=example.excluded)
