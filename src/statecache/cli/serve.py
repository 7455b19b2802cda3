"""Keeping the model loaded: `serve` and `mcp`."""

import os
import signal
import sys
from typing import Annotated

import typer

from statecache.cli.options import COMPOSITION, DECODING, ENGINE, RETRIEVAL, Call, command
from statecache.cli.terminal import print_json
from statecache.errors import Exit, needing_extra
from statecache.store.location import require_store


@command(*RETRIEVAL, *COMPOSITION, *DECODING, "keep_states", "model", *ENGINE, "store")
def serve(
    call: Call,
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="The port; 0 picks a free one.")
    ] = 8750,
    host: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS",
            help="The address to listen on. Any but loopback needs STATECACHE_TOKEN.",
        ),
    ] = "127.0.0.1",
) -> None:
    """Keep the model loaded, and answer over HTTP.

    It also offers OpenAI's chat completions API. The options that it shares with `query` set the
    defaults of every request.
    """
    with needing_extra("serve"):
        from statecache.serve import server
    from statecache.serve.protocol import TOKEN_VARIABLE

    def announce(url: str) -> None:
        call.reporter.note(f"serving {call.store} at {url}; ask with `query --server {url}`")
        if call.json:
            print_json({"url": url})

    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    server.serve(call.open(many=True), host, port, token, announce)


@command(*RETRIEVAL, *COMPOSITION, *DECODING, "keep_states", "model", *ENGINE, "store")
def mcp(call: Call) -> None:
    """Offer search and query as MCP tools, over stdio."""
    require_store(call.store)
    with needing_extra("mcp"):
        from statecache.serve.mcp import make_tools

    for number in (signal.SIGINT, signal.SIGTERM):
        # The SDK's thread that reads stdin cannot be stopped, and nothing here writes to the store.
        signal.signal(number, lambda *_: os._exit(Exit.INTERRUPTED))
    if sys.stdin.isatty():
        call.reporter.note("waiting for an MCP client on stdin: name this command in its settings")
    make_tools(call.open(many=True)).run("stdio")
