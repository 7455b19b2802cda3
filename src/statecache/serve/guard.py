"""Who may ask. A web page can reach a loopback port too, so the name that it uses is checked."""

import hmac
import ipaddress
from pathlib import Path
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from statecache.serve.accounts import may_read
from statecache.serve.protocol import TOKEN_VARIABLE
from statecache.serve.requests import Refusal
from statecache.serve.responses import error_response


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Guard:
    def __init__(self, app: ASGIApp, store: Path, token: str, is_local: bool) -> None:
        """A server that is not local has a token, and may go by any name."""
        self._app, self._store, self._token, self._is_local = app, store, token, is_local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = scope["type"] == "http" and self._refusal(scope)
        app = error_response(refusal, scope["path"]) if refusal else self._app
        await app(scope, receive, send)

    def _refusal(self, scope: Scope) -> Refusal | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if self._is_local and not is_loopback(_name_in(host)):
            return Refusal(403, "forbidden", "this server is local: call it localhost or 127.0.0.1")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return Refusal(403, "forbidden", "a page of another origin may not ask this server")
        if scope["path"] == "/health":
            return None
        if not (self._token or may_read(self._store, scope["client"][1], scope["server"][1])):
            advice = f"its owner may share it, or start the server with {TOKEN_VARIABLE}"
            return Refusal(403, "forbidden", f"the store is another account's: {advice}")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_known = hmac.compare_digest(given.strip().encode(), self._token.encode())
        if self._token and not (is_known and scheme.lower() == "bearer"):
            return Refusal(
                401, "unauthorized", f"the token is missing or wrong: set {TOKEN_VARIABLE}"
            )
        return None


def _name_in(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
