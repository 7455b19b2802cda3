"""Running the routes under uvicorn."""

import socket
from collections.abc import Callable
from contextlib import closing, suppress

import uvicorn

from statecache.api import StateCache
from statecache.errors import ServerError, UsageError
from statecache.serve.app import make_app
from statecache.serve.guard import is_loopback
from statecache.serve.protocol import TOKEN_VARIABLE
from statecache.serve.workers import Workers

MOST_CONNECTIONS = 512
DRAINING_S = 10  # for the questions in hand, after SIGTERM or Ctrl-C


def serve(
    cache: StateCache, host: str, port: int, token: str, on_ready: Callable[[str], None]
) -> None:
    """Until it is interrupted. `on_ready` is given its URL."""
    if not (is_loopback(host) or token):
        raise UsageError(
            f"other machines could reach {host or 'every address'}: set {TOKEN_VARIABLE} to a "
            "secret, or leave out --host"
        )
    with _listening(host, port) as listener, closing(Workers()) as workers:
        cache.load()
        config = uvicorn.Config(
            make_app(cache, workers, token, is_loopback(host)),
            log_level="warning",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            limit_concurrency=MOST_CONNECTIONS,
            timeout_graceful_shutdown=DRAINING_S,
        )
        on_ready(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        with suppress(KeyboardInterrupt):  # which is how a server is meant to end
            uvicorn.Server(config).run([listener])


def _listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise ServerError(
            f"cannot listen on {host}, port {port} ({error.strerror}): choose another --port or "
            "--host"
        ) from error
    # Connections inherit it. Without it, a reply's body waits 40 ms behind its header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
