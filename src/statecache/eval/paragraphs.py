"""Paragraphs with questions about them, as SQuAD and its relatives give them, or without."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from statecache.eval.records import Fields, Text, read_records


class Answer(msgspec.Struct):
    text: str
    answer_start: int


class Question(msgspec.Struct):
    question: Text
    answers: list[str | Answer]  # the official files place each answer, the flat form the first
    answer_start: int = -1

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
