"""Training data in one form, whichever form its files have."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from statecache.corpus.chunker import Span
from statecache.eval.paragraphs import Paragraph, read_paragraphs
from statecache.eval.records import read_lines, read_records
from statecache.eval.tasks import msmarco
from statecache.eval.tasks.task import Example

# A few chunks' worth of prose, ending with a paragraph or else with a sentence if it can.
_PIECE = re.compile(r".{1000,3000}?(?:[.!?]\n|\n\n)|.{1,3000}(?:[.!?]\s|\Z)|.{1,3000}", re.DOTALL)


class Passage(NamedTuple):
    text: str
    title: str = ""


class Labelled(NamedTuple):
    question: str
    answer: str
    holder: int | None  # the passage that the answer is quoted from, if it is a quotation
    span: Span = (0, 0)
    support: Sequence[int] = ()  # passages that are needed whole


class Record(NamedTuple):
    """Passages that are drawn together, and the questions that came with them."""

    passages: Sequence[Passage]
    questions: Sequence[Labelled] = ()


def prose_records(text: str, title: str = "") -> Iterator[Record]:
    pieces = (piece.strip() for piece in _PIECE.findall(text))
    return (Record([Passage(piece, title)]) for piece in pieces if piece)


def read_data(path: Path) -> Iterator[Record]:
    """The first row says which form the rows have. A file that is not JSON is prose."""
    if not {".json", ".jsonl"} & set(path.suffixes):
        return prose_records("".join(read_lines(path)))
    first = next(read_records(path, dict), {})
    if "query" in first:
        return map(_passage_record, msmarco.read_answered(path))
    if "question" in first:
        return read_records(path, lambda fields: msgspec.convert(fields, _QuestionRow).record())
    return _paragraph_records(read_paragraphs(path))


def _paragraph_records(paragraphs: Iterable[Paragraph]) -> Iterator[Record]:
    for paragraph in paragraphs:
        text, title = paragraph.context, paragraph.title.replace("_", " ")
        questions = [
            Labelled(asked.question, asked.accepted[0], 0, span)
            if (span := asked.span(text))
            else Labelled(asked.question, asked.accepted[0], None, support=[0])
            for asked in paragraph.qas
        ]
        if questions:
            yield Record([Passage(text, title)], questions)
        else:
            yield from prose_records(text, title)


def _passage_record(example: Example) -> Record:
    paragraphs = [_Marked(text, gold=text in example.gold) for text in example.pool]
    return _QuestionRow(example.question, example.answers[0], paragraphs=paragraphs).record()


class _Marked(msgspec.Struct):
    text: str
    title: str = ""
    gold: bool = False


class _QuestionRow(msgspec.Struct):
    question: str
    answer: str = ""
    answers: list[str] = []
    context: str | list[str | tuple[str, list[str]]] = ""  # the last is HotpotQA's official form
    supporting_facts: list[tuple[str, int]] = []
    paragraphs: list[_Marked] = []

    def record(self) -> Record:
        paragraphs = [p for p in self.paragraphs or self._context() if p.text.strip()]
        answer = (self.answer or next(iter(self.answers), "")).strip()
        if not (self.question.strip() and answer and paragraphs):
            raise ValueError("it needs a question, an answer, and a context or paragraphs")
        passages = [Passage(f"{p.title}: {p.text}" if p.title else p.text) for p in paragraphs]
        gold = [at for at, paragraph in enumerate(paragraphs) if paragraph.gold]
        quotation = re.compile(rf"(?<!\w){re.escape(answer)}(?!\w)")
        for at in gold or range(len(passages)):
            if match := quotation.search(passages[at].text):
                return Record(passages, [Labelled(self.question, answer, at, match.span(), gold)])
        support = gold or range(len(passages))
        return Record(passages, [Labelled(self.question, answer, None, support=support)])

    def _context(self) -> Iterator[_Marked]:
        gold_titles = {title for title, _ in self.supporting_facts}
        for item in [self.context] if isinstance(self.context, str) else self.context:
            title, sentences = ("", [item]) if isinstance(item, str) else item
            yield _Marked("".join(sentences), title, title in gold_titles)
