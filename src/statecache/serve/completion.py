"""Reading a request for a chat completion, by OpenAI's specification."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from statecache.answer import check_question
from statecache.errors import UsageError
from statecache.serve.protocol import MOST, REQUEST_SETTINGS
from statecache.serve.requests import Refusal, converted, within_limits
from statecache.settings import SETTING_NAMES

MOST_STOPS = 4

# Fields that ask for what cannot be had, and those of their values that ask for nothing. The rest
# of OpenAI's are hints or labels, or offer tools, which a model is free not to call.
UNSUPPORTED: dict[str, list[object]] = {
    "audio": [],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "logit_bias": [{}],
    "logprobs": [False],
    "modalities": [["text"]],
    "moderation": [],
    "n": [1],
    "presence_penalty": [0],
    "response_format": [{"type": "text"}],
    "store": [False],
    "tool_choice": ["none", "auto"],
    "top_logprobs": [0],
    "web_search_options": [],
}


class _Part(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Message(msgspec.Struct):
    role: str
    content: Any = None  # only the last one of the user's need be text


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Completion(NamedTuple):
    question: str
    options: dict[str, Any]  # settings
    stops: list[str] | None
    top_p: float
    stream: bool
    include_usage: bool


def read_completion(fields: dict[str, Any]) -> Completion:
    def read(name: str, kind: Any, default: object = None) -> Any:
        with _blaming(name):
            return converted(fields[name], kind, name) if name in fields else default

    for name, idle in UNSUPPORTED.items():
        if name in fields and fields[name] not in idle:
            raise unsupported(name, *idle)
    with _blaming("messages"):
        check_question(question := _question(read("messages", list[_Message], [])))

    options = _settings(fields)
    for name in ("max_tokens", "max_completion_tokens"):
        if most := read(name, Annotated[int, Meta(ge=1)]):
            options["max_tokens"] = min(most, MOST["max_tokens"])  # a ceiling, not a wish
    if (seed := read("seed", int)) is not None:
        options["seed"] = seed % 2**64
    stops = read("stop", str | Annotated[list[str], Meta(max_length=MOST_STOPS)])
    return Completion(
        question,
        options,
        None if stops is None else _checked_stops([stops] if isinstance(stops, str) else stops),
        top_p=read("top_p", Annotated[float, Meta(ge=0, le=1)], 1),
        stream=read("stream", bool, False),
        include_usage=bool(read("stream_options", _StreamOptions, _StreamOptions()).include_usage),
    )


def unsupported(name: str, *idle: object) -> Refusal:
    others = "".join(f", or give {json.dumps(value)}" for value in idle)
    return Refusal(400, "usage", f"this {name} is not supported: leave it out{others}", name)


def _question(messages: list[_Message]) -> str:
    said = next((it.content for it in reversed(messages) if it.role == "user"), None)
    if isinstance(said, str):
        return said
    return "\n".join(part.text for part in converted(said or [], list[_Part], "the last message"))


def _settings(fields: dict[str, Any]) -> dict[str, Any]:
    """Those that are spelt, and meant, as in statecache.toml."""
    options: dict[str, Any] = {}
    for name, value in fields.items():
        if name in SETTING_NAMES and name not in ("model", "max_tokens", "seed", "stop"):
            with _blaming(name):
                options |= within_limits({name: value}, REQUEST_SETTINGS)
    return options


def _checked_stops(stops: list[str]) -> list[str]:
    with _blaming("stop"):
        return [within_limits({"stop": stop}, REQUEST_SETTINGS)["stop"] for stop in stops if stop]


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise Refusal(400, error.code, str(error), field) from error
