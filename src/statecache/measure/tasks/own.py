"""The user's own questions and answers. Their documents are in the user's store."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from statecache.measure.records import Fields, Text, read_records
from statecache.measure.tasks.task import Draw, Exam, Example, RetrievalTask
from statecache.pipeline.question import MAX_QUESTION_CHARS
from statecache.store.chunks import Chunk

_Answer = Text | int | float  # a year is easily written without its quotes


class _Row(msgspec.Struct):
    question: Annotated[str, Meta(pattern=r"\S", max_length=MAX_QUESTION_CHARS)]
    answer: _Answer | list[_Answer] | None = None
    answers: list[_Answer] | None = None
    path: str | None = None


class Own(RetrievalTask):
    asks_users_store = True

    def load(self, data: Path, draw: Draw) -> Exam:
        return Exam(draw.limited(read_records(data, _parse)))

    def is_gold(self, example: Example, chunk: Chunk) -> bool:
        """Here `gold` is a pattern of paths. A chunk there must also hold an answer."""
        holds_answer = any(text.casefold() in chunk.text.casefold() for text in example.answers)
        return holds_answer and fnmatchcase(chunk.origin.path, example.gold[0])


def _parse(fields: Fields) -> Example:
    row = msgspec.convert(fields, _Row)
    given = [*(row.answer if isinstance(row.answer, list) else [row.answer]), *(row.answers or ())]
    if not (answers := [str(answer) for answer in given if answer is not None]):
        raise ValueError('it has no "answer" or "answers"')
    return Example(row.question, answers, gold=[row.path or "*"])
