from typing import Annotated

import typer

from statecache.cli.options import Call, command
from statecache.cli.terminal import safe_name, say
from statecache.files import as_paths
from statecache.progress import counted, human_bytes


@command("wait", "store")
def snapshot(
    call: Call,
    folder: Annotated[
        str, typer.Argument(metavar="DIR", help="A new folder, or an earlier snapshot.")
    ],
    with_models: Annotated[
        bool, typer.Option("--with-models", help="Add the model and the embedder.")
    ] = False,
) -> None:
    """Write the latest commit as a store of its own.

    It uses hard links where they work.
    """
    from statecache.maintain import snapshot as library

    [target] = as_paths([folder])
    made = library.snapshot(
        call.store, target, call.overrides, call.reporter, with_models=with_models
    )
    contents = f"{counted(made.chunks, 'chunk')}, {human_bytes(made.bytes)}"
    call.report(made, lambda _: say(f"wrote {safe_name(made.store)}: {contents}"))
