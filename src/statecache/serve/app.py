"""The routes of `serve`. Each takes a command's options and returns its JSON."""

import json
import threading
from collections.abc import Callable

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from statecache import __version__
from statecache.api import StateCache
from statecache.errors import StatecacheError
from statecache.serve.chat import Chat
from statecache.serve.guard import Guard
from statecache.serve.protocol import (
    REQUEST_SETTINGS,
    SEARCH_SETTINGS,
    STORE_HEADER,
    WARNINGS_HEADER,
)
from statecache.serve.requests import Asked, Refusal, read_asked
from statecache.serve.responses import error_response, json_response
from statecache.serve.warnings import Warnings
from statecache.serve.workers import Workers


def make_app(cache: StateCache, workers: Workers, token: str, is_local: bool) -> Starlette:
    async def respond(
        request: Request, asked: Asked, work: Callable[[StateCache, threading.Event], object]
    ) -> Response:
        own = cache.using(warnings := Warnings(), **asked.fields.defaults)
        try:
            response = json_response(await workers.run(request, lambda cancel: work(own, cancel)))
        except StatecacheError as error:
            response = error_response(error, request.url.path)
        response.headers[WARNINGS_HEADER] = json.dumps(warnings.messages)
        response.headers[STORE_HEADER] = json.dumps(str(cache.folder.resolve()))
        return response

    async def query(request: Request) -> Response:
        own = ("question", "chunk", "trace", "attribute", "defaults")
        fields, options = asked = await read_asked(request, own, REQUEST_SETTINGS)
        options |= {"chunks": fields.chunks, "trace": fields.trace, "attribute": fields.attribute}

        def work(cache: StateCache, cancel: threading.Event) -> object:
            return cache.query(fields.question, cancel=cancel, **options)

        return await respond(request, asked, work)

    async def search(request: Request) -> Response:
        fields, options = asked = await read_asked(
            request, ("question", "defaults"), SEARCH_SETTINGS
        )
        return await respond(request, asked, lambda it, _: it.search(fields.question, **options))

    async def settings(request: Request) -> Response:
        fields, options = asked = await read_asked(request, ("chunk", "defaults"), REQUEST_SETTINGS)

        def work(cache: StateCache, cancel: threading.Event) -> object:
            found = cache.load(chunks=fields.chunks, **options)
            return {name: getattr(found, name) for name in REQUEST_SETTINGS}

        return await respond(request, asked, work)

    async def status(request: Request) -> Response:
        return json_response(await workers.run(request, lambda cancel: cache.status()))

    async def health(request: Request) -> Response:
        return json_response({"ok": True, "version": __version__, "pending": workers.pending})

    chat = Chat(cache, workers)
    posted = {"/query": query, "/search": search, "/settings": settings}
    posted["/v1/chat/completions"] = chat.complete
    got = {"/status": status, "/health": health, "/v1/models": chat.models}
    got["/v1/models/{id:path}"] = chat.model
    routes = [Route(path, endpoint, methods=["POST"]) for path, endpoint in posted.items()]
    routes += [Route(path, endpoint) for path, endpoint in got.items()]
    failures = (StatecacheError, Refusal, HTTPException, ClientDisconnect, Exception)
    return Starlette(
        routes=routes,
        middleware=[Middleware(Guard, cache.folder, token, is_local)],
        exception_handlers=dict.fromkeys(failures, _failed),
    )


async def _failed(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = (f"{min(route.methods)} {route.path_format}" for route in request.app.routes)
        message = f"there is no {request.method} {request.url.path}: use {', '.join(routes)}"
        error = Refusal(error.status_code, "no_route", message)
    return error_response(error, request.url.path)
