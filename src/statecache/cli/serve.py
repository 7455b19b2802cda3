import os
from typing import Annotated

import typer

from statecache.cli.options import ANSWERING, ENGINE, RETRIEVAL, Call, command
from statecache.cli.terminal import print_json
from statecache.errors import needing_extra


@command(*RETRIEVAL, "compose", *ANSWERING, "on_miss", "keep_states", "model", *ENGINE, "store")
def serve(
    call: Call,
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any that is free.")
    ] = 8750,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Beyond loopback, it needs STATECACHE_TOKEN.")
    ] = "127.0.0.1",
) -> None:
    """Keep the model warm, and answer over HTTP.

    The options of `query` set the defaults of every request.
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
