"""Data for the objective `choice`: multiple-choice questions, and general instructions."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from statecache.errors import InputError
from statecache.eval.records import Fields, Text, read_records
from statecache.eval.tasks.science import parse_question
from statecache.train.recipe import Source
from statecache.train.sources import matching_files


class Lesson(NamedTuple):
    question: str
    answer: str
    options: Sequence[str] = ()  # an instruction has none


class _Instruction(msgspec.Struct):
    instruction: Text
    output: Text
    input: str = ""


class _Message(msgspec.Struct):
    role: str
    content: str


def load_lessons(source: Source, data: Path) -> tuple[list[Lesson], list[Lesson]]:
    """The part to train on, and the tail that is held out for validation."""
    files = matching_files(str(source.files), data)
    if not (lessons := [lesson for path in files for lesson in read_records(path, _parse)]):
        raise InputError(f"no row matches {source.files} in {data}: check --data and the recipe")
    kept = source.kept(len(lessons))
    return lessons[:kept], lessons[kept:]


def _parse(fields: Fields) -> Lesson:
    if "instruction" in fields:
        row = msgspec.convert(fields, _Instruction)
        return Lesson(f"{row.instruction}\n{row.input}".strip(), row.output.strip())
    if "messages" in fields:
        messages = msgspec.convert(fields["messages"], list[_Message])
        first = {message.role: message.content.strip() for message in reversed(messages)}
        if not (first.get("user") and first.get("assistant")):
            raise ValueError("it needs a message of the user's, and one of the assistant's")
        return Lesson(first["user"], first["assistant"])
    asked = parse_question(fields)
    return Lesson(asked.question, asked.answers[0], [option.text for option in asked.options])
