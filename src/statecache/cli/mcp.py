import os
import signal
import sys

from statecache.cli.options import ANSWERING, ENGINE, RETRIEVAL, Call, command
from statecache.errors import Exit, needing_extra
from statecache.store.location import require_store


@command(*RETRIEVAL, "compose", *ANSWERING, "on_miss", "keep_states", "model", *ENGINE, "store")
def mcp(call: Call) -> None:
    """Offer search and query as MCP tools, over stdio."""
    require_store(call.store)
    with needing_extra("mcp"):
        from statecache.serve.tools import make_tools

    for number in (signal.SIGINT, signal.SIGTERM):
        # The SDK's thread that reads stdin cannot be stopped, and nothing here writes to the store.
        signal.signal(number, lambda *_: os._exit(Exit.INTERRUPTED))
    if sys.stdin.isatty():
        call.reporter.note("waiting for an MCP client on stdin: name this command in its settings")
    make_tools(call.open(many=True)).run("stdio")
