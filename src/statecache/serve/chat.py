"""OpenAI's chat completions. The user's last message is the question."""

import asyncio
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from statecache.answer import Answer
from statecache.api import StateCache
from statecache.serve.completion import Completion, read_completion, unsupported
from statecache.serve.protocol import CLOSEST, DECLINED
from statecache.serve.requests import Refusal, read_object
from statecache.serve.responses import as_json, described, json_response
from statecache.serve.stops import CutStream, cut
from statecache.serve.warnings import Warnings
from statecache.serve.workers import Workers, unless_hung_up

MODEL = "statecache"  # a request's own `model` is ignored: it can load nothing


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
            raise Refusal(404, "model_not_found", message, "model")
        return json_response(self._model)

    async def complete(self, request: Request) -> Response:
        asked = read_completion(await read_object(request))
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
        self, asked: Completion, cancel: threading.Event, give: Callable[[str], None] | None = None
    ) -> _Finished:
        cache, stops = self._cache.using(warnings := Warnings(), **asked.options), asked.stops or []
        settings = cache.load()
        if settings.temperature and asked.top_p < 1:  # it cannot change the likeliest token
            raise unsupported("top_p", 1)
        if asked.stops is not None and settings.decode == "free":
            # A quoting model keeps its own, which is how it has learnt to end an answer.
            cache = cache.using(stop=next(iter(stops), ""))
        stream = CutStream(stops, give)
        answer = cache.query(asked.question, on_text=stream.add, cancel=cancel)
        stream.finish(content := cut(_content(answer), stops))
        ran_out = content == answer.answer and answer.tokens.generated >= settings.max_tokens
        ours = ("declined", "confidence", "quote", "sources")
        extras = {name: getattr(answer, name) for name in ours} | {"warnings": warnings.messages}
        return _Finished(content, "length" if ran_out else "stop", _usage(answer), extras)

    async def _stream(self, request: Request, asked: Completion, head: dict[str, Any]) -> Response:
        pieces, loop = asyncio.Queue[str | None](), asyncio.get_running_loop()
        head = head | {"object": "chat.completion.chunk"}
        head |= {"usage": None} if asked.include_usage else {}

        def give(piece: str) -> None:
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

        result = self._workers.start(lambda cancel: self._ask(asked, cancel, give))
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
