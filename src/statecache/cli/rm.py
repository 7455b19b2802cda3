from typing import Annotated

import typer

from statecache.cli.options import Call, command
from statecache.cli.terminal import say
from statecache.files import as_paths
from statecache.progress import counted


@command("wait", "store")
def rm(call: Call, paths: Annotated[list[str], typer.Argument(metavar="PATH...")]) -> None:
    """Forget sources, folders or files.

    No word of them is left in the store, and they stay out until `encode` names them again. Your
    files are not touched, but what came from stdin is deleted.
    """
    from statecache.maintain.remove import forget

    removed = forget(call.store, as_paths(paths), call.reporter, call.overrides.resolve().wait)
    call.report(
        {"documents": {"removed": removed}}, lambda _: say(f"forgot {counted(removed, 'document')}")
    )
