from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated

import typer

from statecache.cli.options import Call, command
from statecache.cli.terminal import from_here, print_json, safe_name, say, staleness, styled

if TYPE_CHECKING:
    from statecache.maintain.browse import ListedFile


@command("store")
def ls(
    call: Call,
    glob: Annotated[
        str | None, typer.Argument(metavar="[GLOB]", help="Only these paths, or this folder.")
    ] = None,
) -> None:
    """List the store's files. With -q, their whole paths alone."""
    from statecache.maintain.browse import list_files

    files = list_files(call.store, glob, call.reporter)
    if call.json:
        print_json({"files": files})
        return
    one_root = len({file.root for file in files}) == 1
    if files and not call.quiet:
        say(styled("documents   chunks   states  path", bold=True))
    for file in files:
        path = safe_name(file.path) if one_root else from_here(file.root, file.path)
        counts = f"{file.documents:9,} {file.chunks:8,} {file.states:8,}"
        whole = safe_name(str(PurePath(file.root, file.path)))
        say(whole if call.quiet else f"{counts}  {path}{_remark(file)}")


def _remark(file: "ListedFile") -> str:
    remark = file.problem or (staleness(file.root, file.path) if file.stale else None)
    return styled(f"  ({safe_name(remark)})", fg="yellow") if remark else ""
