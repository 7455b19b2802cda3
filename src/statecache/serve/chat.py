"""OpenAI's chat completions. The user's last message is the question."""

import asyncio
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from statecache.api import StateCache
from statecache.errors import UsageError
from statecache.pipeline.answer import Answer
from statecache.pipeline.question import check_question
from statecache.serve.protocol import CLOSEST, DECLINED, MOST, REQUEST_SETTINGS
from statecache.serve.requests import converted, read_object, within_limits
from statecache.serve.responses import as_json, described, json_response
from statecache.serve.warnings import Warnings
from statecache.serve.workers import Workers, unless_hung_up

MODEL = "statecache"  # a request's own `model` is ignored: it can load nothing


class _Part(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Message(msgspec.Struct):
    role: str
    content: Any = None  # only the last one of the user's need be text


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Body(msgspec.Struct):
    messages: list[_Message]
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    n: Literal[1] = 1

    @property
    def question(self) -> str:
        said = next((it.content for it in reversed(self.messages) if it.role == "user"), None)
        if isinstance(said, str):
            return said
        return "\n".join(part.text for part in converted(said or [], list[_Part]))


class Chat:
    def __init__(self, cache: StateCache, workers: Workers) -> None:
        self._cache, self._workers, self._started = cache, workers, int(time.time())

    async def models(self, request: Request) -> Response:
        model = {"id": MODEL, "object": "model", "created": self._started, "owned_by": MODEL}
        return json_response({"object": "list", "data": [model]})

    async def complete(self, request: Request) -> Response:
        fields = await read_object(request)
        body, warnings = converted(fields, _Body), Warnings()
        cache = self._cache.using(warnings, **_options(fields))
        check_question(body.question)
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}
        head["model"] = MODEL

        def ask(cancel: threading.Event, give: Callable[[str], None] | None = None) -> _Finished:
            answer = cache.query(body.question, on_text=give, cancel=cancel)
            if answer.declined and give:
                give(_content(answer))
            is_cut = not answer.declined and answer.tokens.generated >= cache.load().max_tokens
            ours = ("declined", "confidence", "quote", "sources")
            extras = {name: getattr(answer, name) for name in ours}
            return answer, "length" if is_cut else "stop", extras | {"warnings": warnings.messages}

        if body.stream:
            return await self._stream(request, ask, head, bool(body.stream_options.include_usage))
        answer, reason, extras = await self._workers.run(request, ask)
        message = {"role": "assistant", "content": _content(answer)}
        choices = [{"index": 0, "message": message, "finish_reason": reason}]
        whole = {"object": "chat.completion", "choices": choices, "usage": _usage(answer)}
        return json_response(head | whole | extras)

    async def _stream(
        self, request: Request, ask: Callable[..., "_Finished"], head: dict[str, Any], usage: bool
    ) -> Response:
        pieces, loop = asyncio.Queue[str | None](), asyncio.get_running_loop()

        def give(piece: str) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, piece)

        def event(delta: object, reason: str | None = None, **others: object) -> str:
            choices = [{"index": 0, "delta": delta, "finish_reason": reason}]
            chunk = {**head, "object": "chat.completion.chunk", "choices": choices, **others}
            return f"data: {as_json(chunk)}\n\n"

        async def events(piece: str | None) -> AsyncIterator[str]:
            yield event({"role": "assistant", "content": ""})
            while piece is not None:
                yield event({"content": piece})
                piece = await pieces.get()
            if error := result.exception():
                yield f"data: {as_json(described(error)[1])}\n\n"
                return
            answer, reason, extras = result.result()
            yield event({}, reason, **extras)
            if usage:
                yield event({}, choices=[], usage=_usage(answer))
            yield "data: [DONE]\n\n"

        result = self._workers.start(lambda cancel: ask(cancel, give))
        result.add_done_callback(lambda _: pieces.put_nowait(None))
        first = asyncio.ensure_future(pieces.get())
        try:  # until the first piece, a failure can still have its own status
            if await unless_hung_up(request, first) is None:
                result.result()
        except BaseException:
            result.cancel()
            raise
        return _Events(events(first.result()), result.cancel)


_Finished = tuple[Answer, str, dict[str, Any]]  # why it ended, and the fields that are ours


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


def _options(fields: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's names are mostly ours. Its other fields are ignored, as its clients send many."""
    options = {name: value for name, value in fields.items() if name in REQUEST_SETTINGS}
    if "max_completion_tokens" in fields:
        options["max_tokens"] = fields["max_completion_tokens"]
    if isinstance(options.get("max_tokens"), int):  # clients send a ceiling, not a wish
        options["max_tokens"] = min(options["max_tokens"], MOST["max_tokens"])
    if options.get("seed") == -1:  # which some send for none
        del options["seed"]
    if isinstance(stops := options.get("stop"), list):
        if len(stops) > 1:
            raise UsageError("there can be only one stop sequence: give one")
        options |= {"stop": stops[0]} if options.pop("stop") else {}
    return within_limits(options, REQUEST_SETTINGS)


def _content(answer: Answer) -> str:
    """Most clients show nothing else, and an empty message would look like a fault."""
    if not answer.declined:
        return answer.answer
    places = dict.fromkeys(
        f"\n- {source.path}" + (f": {source.heading}" if source.heading else "")
        for source in answer.sources[:CLOSEST]
    )
    return DECLINED + " The closest passages are in:\n" * bool(places) + "".join(places)


def _usage(answer: Answer) -> dict[str, object]:
    tokens = answer.tokens
    return {
        "prompt_tokens": tokens.reused + tokens.read,
        "prompt_tokens_details": {"cached_tokens": tokens.reused},
        "completion_tokens": tokens.generated,
        "total_tokens": tokens.reused + tokens.read + tokens.generated,
    }
