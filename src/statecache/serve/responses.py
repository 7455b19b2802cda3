"""Results and errors as HTTP, in the JSON that the commands print."""

import json
from collections.abc import Mapping

import msgspec
from starlette.responses import Response

from statecache.errors import StatecacheError
from statecache.serve.protocol import STATUSES
from statecache.serve.requests import Refusal

OPENAI_ROUTES = "/v1/"


def as_json(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value))


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(as_json(value), status, headers, "application/json")


def described(error: BaseException, route: str) -> tuple[int, dict[str, object]]:
    """Its status and its body. What was not foreseen is only for the server's log."""
    status, code, message, field = 500, "failed", "the server failed: see its log", None
    if isinstance(error, Refusal):
        status, code, message, field = error.status, error.code, str(error), error.field
    elif isinstance(error, StatecacheError):
        status, code, message = STATUSES.get(type(error), 500), error.code, str(error)
    body: dict[str, object] = {"code": code, "message": message}
    if route.startswith(OPENAI_ROUTES):
        kind = "invalid_request_error" if status < 500 else "server_error"
        body |= {"type": kind, "param": field}
    return status, {"error": body}


def error_response(error: Exception, route: str) -> Response:
    status, body = described(error, route)
    return json_response(body, status, error.headers if isinstance(error, Refusal) else None)
