from typing import TYPE_CHECKING, Annotated

import typer

from statecache.cli.options import Call, command
from statecache.cli.terminal import position, safe, safe_name, say, styled
from statecache.progress import counted

if TYPE_CHECKING:
    from statecache.maintain.browse import Shown


@command("store")
def show(
    call: Call,
    name: Annotated[
        str, typer.Argument(metavar="PATH", help="A file, PATH:LINE, or a chunk's id.")
    ],
) -> None:
    """Show a file's chunks, as the store holds them."""
    from statecache.maintain import browse

    shown = browse.show(call.store, name, call.reporter)
    if shown.stale:
        call.reporter.warn(f"{shown.path} has changed since: run `statecache encode`")
    call.show(shown, _print_chunks)


def _print_chunks(shown: "Shown") -> None:
    for chunk in shown.chunks:
        place = safe_name(shown.path) + position(chunk.line, chunk.page)
        facts = f"{chunk.id}  {counted(chunk.tokens, 'token')}{', no state' * (not chunk.cached)}"
        say(f"{styled(place, bold=True)}  {styled(facts, dim=True)}")
        if chunk.heading:
            say(styled(safe(chunk.heading), dim=True))
        say(f"{safe(chunk.text)}\n")
