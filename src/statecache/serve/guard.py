"""Who may use the server.

A web page can reach a loopback port, so Host and Origin are checked. So can every account on the
machine, so without a token the client's account must be one that may read the store.
"""

import hmac
import ipaddress
import os
import stat
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from statecache.serve.bodies import RequestError, error_response
from statecache.serve.protocol import TOKEN_VARIABLE
from statecache.store.location import CATALOG

SOCKET_TABLES = Path("/proc/net/tcp"), Path("/proc/net/tcp6")
ROOT = 0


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

    def _refusal(self, scope: Scope) -> RequestError | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if self._is_local and not is_loopback(_name_in(host)):
            return RequestError(
                403, "forbidden", "this server is local: address it as localhost or 127.0.0.1"
            )
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return RequestError(403, "forbidden", "cross-origin requests are not allowed")
        if scope["path"] == "/health":
            return None
        if not (self._token or may_read(self._store, scope["client"][1], scope["server"][1])):
            advice = f"its owner may share it, or start the server with {TOKEN_VARIABLE}"
            return RequestError(403, "forbidden", f"the store belongs to another user: {advice}")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_known = hmac.compare_digest(given.strip().encode(), self._token.encode())
        if self._token and not (is_known and scheme.lower() == "bearer"):
            return RequestError(
                401, "unauthorized", f"the token is missing or wrong: set {TOKEN_VARIABLE}"
            )
        return None


def _name_in(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def may_read(store: Path, client_port: int, server_port: int) -> bool:
    """Of the account at the other end of a connection. True where the system does not name it."""
    trusted = {ROOT, os.geteuid()}
    with suppress(OSError):
        if _is_public(catalog := (store / CATALOG).resolve()):
            return True
        trusted.add(catalog.stat().st_uid)
    owners = _owners_by_ports()
    if clients := owners.get((client_port, server_port)):
        return clients <= trusted
    return (server_port, client_port) not in owners


def _is_public(file: Path) -> bool:
    is_in_reach = all(folder.stat().st_mode & stat.S_IXOTH for folder in file.parents)
    return is_in_reach and bool(file.stat().st_mode & stat.S_IROTH)


def _owners_by_ports() -> dict[tuple[int, int], set[int]]:
    """The user ids of Linux's sockets, by their own port and their peer's."""
    owners: dict[tuple[int, int], set[int]] = {}
    for table in SOCKET_TABLES:
        with suppress(OSError):
            for row in table.read_text().splitlines()[1:]:
                _, own, peer, _, _, _, _, user, *_ = row.split()
                owners.setdefault((int(own[-4:], 16), int(peer[-4:], 16)), set()).add(int(user))
    return owners
