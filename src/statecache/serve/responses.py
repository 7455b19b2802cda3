"""Results and errors as HTTP, in the JSON that the commands print."""

import json
from collections.abc import Mapping

import msgspec
from starlette.responses import Response

from statecache.errors import StatecacheError
from statecache.serve.protocol import STATUSES
from statecache.serve.requests import Refusal


def as_json(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value))


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(as_json(value), status, headers, "application/json")


def described(error: BaseException) -> tuple[int, dict[str, object]]:
    """Its status and its body. What was not foreseen is only for the server's log."""
    status, code, message = 500, "failed", "the server failed: see its log"
    if isinstance(error, Refusal):
        status, code, message = error.status, error.code, str(error)
    elif isinstance(error, StatecacheError):
        status, code, message = STATUSES.get(type(error), 500), error.code, str(error)
    return status, {"error": {"code": code, "message": message}}


def error_response(error: Exception) -> Response:
    status, body = described(error)
    return json_response(body, status, error.headers if isinstance(error, Refusal) else None)
