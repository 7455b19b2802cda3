from statecache.cli.options import ANSWERING, ENGINE, RETRIEVAL, Call, command, needing_extra
from statecache.store.location import require_store


@command(*RETRIEVAL, "compose", *ANSWERING, "on_miss", "keep_states", "model", *ENGINE, "store")
def mcp(call: Call) -> None:
    """Offer search and query as MCP tools, over stdio."""
    require_store(call.store)
    with needing_extra("mcp"):
        from statecache.serve.tools import make_tools

    make_tools(call.open(many=True)).run("stdio")
