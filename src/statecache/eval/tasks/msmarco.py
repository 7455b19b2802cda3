"""MS MARCO's question answering (Bajaj et al., 2016): an answer's loss, given the ten passages."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from statecache.eval.records import Fields, Text, find, read_records
from statecache.eval.tasks.task import NO_RETRIEVAL, Dataset, Example, Sampler, Task

METHODS = ["none", "concat", "picaso-r", "picaso-s", "caso", "soup"]
UNANSWERED = ("", "No Answer Present.")


class _Passage(msgspec.Struct):
    passage_text: str
    is_selected: int


class _Row(msgspec.Struct):
    query: Text
    passages: list[_Passage]
    answers: list[str]


class _Columns(msgspec.Struct):
    """Version 2.1 is one object, whose every field maps row numbers to values."""

    query: dict[str, object]
    passages: dict[str, object]
    answers: dict[str, object]


class MsMarco(Task):
    scoring = "perplexity"
    defaults = NO_RETRIEVAL | {"compose": METHODS}

    def load(self, data: Path, sampler: Sampler) -> Dataset:
        path = find(data, "msmarco", "dev_v2.1.json.gz", "dev_v2.1.json", "dev_v1.1.json.gz")
        return Dataset(sampler.limited(read_answered(path)))


def read_answered(path: Path) -> Iterator[Example]:
    examples = (_example(row) for rows in read_records(path, _parse) for row in rows)
    return (example for example in examples if example.answers and example.pool)


def _parse(fields: Fields) -> list[_Row]:
    if not isinstance(fields.get("query"), dict):
        return [msgspec.convert(fields, _Row)]
    columns = msgspec.structs.asdict(msgspec.convert(fields, _Columns))
    rows = [{name: cells.get(at) for name, cells in columns.items()} for at in columns["query"]]
    return msgspec.convert(rows, list[_Row])


def _example(row: _Row) -> Example:
    return Example(
        row.query,
        [answer for answer in row.answers if answer.strip() not in UNANSWERED],
        gold=[passage.passage_text for passage in row.passages if passage.is_selected],
        pool=[passage.passage_text for passage in row.passages],
    )
