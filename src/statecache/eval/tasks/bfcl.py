"""The Berkeley Function Calling Leaderboard (Patil et al.): which tool does a request call for?

Each definition is a chunk, and the options are the tools' names. Arguments are not scored.
"""

import json
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from statecache.eval.records import Fields, Text, find, read_records, read_rows
from statecache.eval.tasks.task import (
    WEIGHTED_SOUPING,
    Count,
    Dataset,
    Example,
    Sampler,
    Task,
    multiple_choice,
)

_Calls = Annotated[list[Annotated[Fields, Meta(min_length=1)]], Meta(min_length=1)]


class _Tool(msgspec.Struct):
    name: Text
    description: str = ""
    parameters: Any = None


class _Row(msgspec.Struct):
    question: str
    tools: list[_Tool]
    calls: _Calls  # each maps a tool's name to its arguments


class _Message(msgspec.Struct):
    role: str
    content: str


class _Official(msgspec.Struct):
    id: str
    question: list[list[_Message]]
    function: list[_Tool]


class _OfficialAnswer(msgspec.Struct):
    id: str
    ground_truth: _Calls


class Bfcl(Task):
    part: Literal["multiple", "live_multiple", "simple_python", "live_simple"] = "multiple"
    tools: Count = 0  # other requests' tools are added, up to this many in all

    scoring = "choice"
    defaults = WEIGHTED_SOUPING | {"tools": [4, 16]}

    def load(self, data: Path, sampler: Sampler) -> Dataset:
        examples = _read(find(data, "bfcl", f"BFCL_v4_{self.part}.json", f"{self.part}.jsonl.gz"))
        all_tools = {name: text for each in examples for name, text in _tools_of(each).items()}

        def padded(example: Example) -> Example:
            own = _tools_of(example)
            others = sampler.distractors([*all_tools], max(0, self.tools - len(own)), [*own])
            names = sampler.shuffled([*own, *others])
            choice = multiple_choice(example.question, names, names.index(example.answers[0]))
            pool = [own.get(name) or all_tools[name] for name in names]
            return choice._replace(gold=example.gold, pool=pool)

        corpus = [definition for example in examples for definition in example.pool]
        return Dataset([*map(padded, sampler.limited(examples))], corpus)


def _read(path: Path) -> list[Example]:
    @cache
    def official_calls() -> dict[str, _Calls]:
        answers = read_rows(path.parent / "possible_answer" / path.name, _OfficialAnswer)
        return {answer.id: answer.ground_truth for answer in answers}

    def parse(fields: Fields) -> Example:
        if "function" not in fields:
            return _example(msgspec.convert(fields, _Row))
        row = msgspec.convert(fields, _Official)
        requests = [said.content for turn in row.question for said in turn if said.role == "user"]
        if not requests or row.id not in official_calls():
            raise ValueError("it has no request, or no row in possible_answer")
        return _example(_Row(requests[-1], row.function, official_calls()[row.id]))

    return list(read_records(path, parse))


def _example(row: _Row) -> Example:
    names = [tool.name for tool in row.tools]
    pool = [f"{tool.name}: {tool.description} {json.dumps(tool.parameters)}" for tool in row.tools]
    label = names.index(next(iter(row.calls[0])))
    choice = multiple_choice(f"{row.question} Which tool does this?", names, label)
    return choice._replace(gold=[pool[label]], pool=pool)


def _tools_of(example: Example) -> dict[str, str]:
    return {option.text: text for option, text in zip(example.options, example.pool, strict=True)}
