"""OpenAI's chat completions API. The user's last message is the question, the rest its history."""

import asyncio
import json
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from statecache.answer import MAX_HISTORY_TURNS, Answer, Turn, check_question
from statecache.api import StateCache
from statecache.corpus.outline import has_open_fence
from statecache.decode.generate import TextStreamer
from statecache.errors import UsageError
from statecache.query.wording import only_tells
from statecache.serve.bodies import (
    RequestError,
    as_json,
    converted,
    described,
    json_response,
    read_object,
    within_limits,
)
from statecache.serve.protocol import (
    CLOSEST,
    DECLINED,
    DECLINES,
    NOTED,
    REQUEST_LIMITS,
    REQUEST_SETTINGS,
    Warnings,
)
from statecache.serve.workers import Workers, unless_hung_up
from statecache.settings import SETTING_NAMES

MODEL = "statecache"  # a request's own `model` is ignored: it can load nothing
MAX_STOPS = 4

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
    history: list[Turn]
    options: dict[str, Any]  # settings
    stops: list[str] | None
    top_p: float
    stream: bool
    include_usage: bool


class _Finished(NamedTuple):
    content: str
    reason: str
    usage: dict[str, object]
    extras: dict[str, Any]  # the fields that are ours


class Chat:
    def __init__(self, cache: StateCache, workers: Workers) -> None:
        self._cache, self._workers, started = cache, workers, int(time.time())
        self._model = {"id": MODEL, "object": "model", "created": started, "owned_by": MODEL}

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._model]})

    async def model(self, request: Request) -> Response:
        if (name := request.path_params["id"]) != MODEL:
            message = f"there is no model {name[:80]}: use {MODEL}"
            raise RequestError(404, "model_not_found", message, "model")
        return json_response(self._model)

    async def complete(self, request: Request) -> Response:
        asked = _read_completion(await read_object(request))
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}
        head["model"] = MODEL
        if asked.stream:
            return await self._stream(request, asked, head)
        finished = await self._workers.run(request, lambda cancel: self._ask(asked, cancel))
        message = {"role": "assistant", "content": finished.content, "refusal": None}
        choices = [_choice(finished.reason, message=message)]
        whole = {"object": "chat.completion", "choices": choices, "usage": finished.usage}
        return json_response(head | whole | finished.extras)

    def _ask(
        self, asked: Completion, cancel: threading.Event, emit: Callable[[str], None] | None = None
    ) -> _Finished:
        cache, stops = self._cache.using(warnings := Warnings(), **asked.options), asked.stops or []
        settings = cache.load()
        if settings.temperature and asked.top_p < 1:  # it cannot change the likeliest token
            raise _unsupported("top_p", 1)
        if asked.stops is not None and settings.decode == "free":
            # A quoting model keeps its own, which is how it has learnt to end an answer.
            cache = cache.using(stop=next(iter(stops), ""))
        stream = CutStream(stops, emit)
        answer = cache.query(
            asked.question, history=asked.history, on_text=stream.add, cancel=cancel
        )
        stream.finish(content := cut(_content(answer), stops))
        ran_out = content == answer.answer and answer.tokens.generated >= settings.max_tokens
        ours = ("declined", "confidence", "quote", "sources")
        extras = {name: getattr(answer, name) for name in ours} | {"warnings": warnings.messages}
        return _Finished(content, "length" if ran_out else "stop", _usage(answer), extras)

    async def _stream(self, request: Request, asked: Completion, head: dict[str, Any]) -> Response:
        pieces, loop = asyncio.Queue[str | None](), asyncio.get_running_loop()
        head = head | {"object": "chat.completion.chunk"}
        head |= {"usage": None} if asked.include_usage else {}

        def emit(piece: str) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, piece)

        def event(delta: object, reason: str | None = None, **others: object) -> str:
            chunk = {**head, "choices": [_choice(reason, delta=delta)], **others}
            return f"data: {as_json(chunk)}\n\n"

        async def events(piece: str | None) -> AsyncIterator[str]:
            yield event({"role": "assistant", "content": ""})
            while piece is not None:
                yield event({"content": piece})
                piece = await pieces.get()
            if error := result.exception():
                yield f"data: {as_json(described(error, request.url.path)[1])}\n\n"
                return
            finished = result.result()
            yield event({}, finished.reason, **finished.extras)
            if asked.include_usage:
                yield event({}, choices=[], usage=finished.usage)
            yield "data: [DONE]\n\n"

        result = self._workers.start(lambda cancel: self._ask(asked, cancel, emit))
        result.add_done_callback(lambda _: pieces.put_nowait(None))
        first = asyncio.ensure_future(pieces.get())
        try:  # until the first piece, a failure can still have its own status
            if await unless_hung_up(request, first) is None:
                result.result()
        except BaseException:
            result.cancel()
            raise
        return _Events(events(first.result()), result.cancel)


class _Events(StreamingResponse):
    def __init__(self, events: AsyncIterator[str], stop: Callable[[], object]) -> None:
        super().__init__(
            events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream"
        )
        self._stop = stop

    async def __call__(self, *arguments: Any) -> None:
        try:
            await super().__call__(*arguments)
        finally:  # also when the client has hung up
            self._stop()


def _choice(reason: str | None, **said: object) -> dict[str, object]:
    return {"index": 0, **said, "logprobs": None, "finish_reason": reason}


def _content(answer: Answer) -> str:
    """Most clients show nothing else, and an empty message would look like a fault."""
    if rest := answer.continuation:
        fence = "\n```" * has_open_fence(answer.answer)
        return f"{answer.answer}{fence}\n\nThis is only the start: it goes on in {rest.path}."
    if not answer.declined:
        return answer.answer
    if only_tells(answer.question):
        return NOTED
    places = dict.fromkeys(
        f"\n- {source.path}" + (f": {source.heading}" if source.heading else "")
        for source in [it for it in answer.sources if it.root][:CLOSEST]  # a turn has none
    )
    why = answer.reason or DECLINED
    return why + " The closest passages are in:\n" * bool(places) + "".join(places)


def _usage(answer: Answer) -> dict[str, object]:
    tokens = answer.tokens
    return {
        "prompt_tokens": tokens.reused + tokens.read,
        "prompt_tokens_details": {"cached_tokens": tokens.reused},
        "completion_tokens": tokens.generated,
        "total_tokens": tokens.reused + tokens.read + tokens.generated,
    }


def _read_completion(fields: dict[str, Any]) -> Completion:
    def read(name: str, kind: Any, default: object = None) -> Any:
        with _blaming(name):
            return converted(fields[name], kind, name) if name in fields else default

    for name, neutral in UNSUPPORTED.items():
        if name in fields and fields[name] not in neutral:
            raise _unsupported(name, *neutral)
    with _blaming("messages"):
        messages = read("messages", list[_Message], [])
        check_question(question := _question(messages))

    options = _settings(fields)
    for name in ("max_tokens", "max_completion_tokens"):
        if limit := read(name, Annotated[int, Meta(ge=1)]):
            options["max_tokens"] = min(
                limit, REQUEST_LIMITS["max_tokens"]
            )  # a ceiling, not a wish
    if (seed := read("seed", int)) is not None:
        options["seed"] = seed % 2**64
    stops = read("stop", str | Annotated[list[str], Meta(max_length=MAX_STOPS)])
    return Completion(
        question,
        _turns(messages)[-MAX_HISTORY_TURNS - 1 : -1],
        options,
        None if stops is None else _checked_stops([stops] if isinstance(stops, str) else stops),
        top_p=read("top_p", Annotated[float, Meta(ge=0, le=1)], 1),
        stream=read("stream", bool, False),
        include_usage=bool(read("stream_options", _StreamOptions, _StreamOptions()).include_usage),
    )


def _unsupported(name: str, *neutral: object) -> RequestError:
    others = "".join(f", or give {json.dumps(value)}" for value in neutral)
    return RequestError(400, "usage", f"this {name} is not supported: leave it out{others}", name)


def _question(messages: list[_Message]) -> str:
    said = next((it.content for it in reversed(messages) if it.role == "user"), None)
    if isinstance(said, str):
        return said
    return "\n".join(part.text for part in converted(said or [], list[_Part], "the last message"))


def _turns(messages: list[_Message]) -> list[Turn]:
    """One for each of the user's messages. Other roles' and what is not text are passed over."""
    turns: list[Turn] = []
    for message in messages:
        parts = message.content if isinstance(message.content, list) else [message.content]
        texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
        text = "\n".join(it for it in texts if isinstance(it, str))
        if message.role == "user":
            turns.append(Turn(text))
        elif message.role == "assistant" and turns and text and not text.startswith(DECLINES):
            turns[-1] = Turn(turns[-1].question, text)
    return turns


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
        raise RequestError(400, error.code, str(error), field) from error


def cut(text: str, stops: Sequence[str]) -> str:
    """OpenAI's `stop`: before the first of `stops` to end, so that no later text moves the cut."""
    found = [(at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0]
    return text[: min(found)[1]].rstrip() if found else text


class CutStream:
    """Passes on the pieces of `cut(text)`, holding back what may be the beginning of a stop."""

    def __init__(self, stops: Sequence[str], emit: Callable[[str], None] | None) -> None:
        self._stops, self._streamer, self._text = stops, TextStreamer("", emit), ""
        self._beginnings = {stop[:n] for stop in stops for n in range(1, len(stop))}

    def add(self, piece: str) -> None:
        text = self._text = self._text + piece
        held = max((len(it) for it in self._beginnings if text.endswith(it)), default=0)
        self._streamer.grow(cut(text, self._stops)[: len(text) - held])

    def finish(self, message: str) -> None:
        self._streamer.finish(message)
