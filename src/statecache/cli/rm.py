from typing import Annotated

import typer

from statecache.cli.options import Call, as_paths, command
from statecache.cli.terminal import print_json, say
from statecache.progress import counted


@command("store")
def rm(call: Call, sources: Annotated[list[str], typer.Argument(metavar="SOURCE...")]) -> None:
    """Forget sources. Their files are not touched."""
    from statecache.pipeline.forget import forget

    removed = forget(call.store, as_paths(sources), call.reporter)
    if call.json:
        print_json({"documents": {"removed": removed}})
    elif not call.quiet:
        say(f"forgot {counted(removed, 'document')}")
