from typing import TYPE_CHECKING, Annotated

import typer

from statecache.cli.options import ENCODING, ENGINE, Call, as_paths, command
from statecache.cli.terminal import say
from statecache.errors import Exit
from statecache.progress import counted

if TYPE_CHECKING:
    from statecache.pipeline.encode import Encoded


@command(*ENCODING, *ENGINE, "store")
def encode(
    call: Call,
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH]...", help="Files or folders to add."),
    ] = None,
) -> None:
    """Read files once, and store each chunk's state.

    Each PATH joins the store's sources. Then whatever has changed in any source is encoded.
    """
    from statecache.pipeline import encode as pipeline

    result = pipeline.encode(call.store, as_paths(paths), call.choices, call.reporter)
    if call.json or not call.quiet:
        call.show(result, print_encoded)
    if any(failure.new for failure in result.failed):
        raise typer.Exit(Exit.SOME_INPUT_BAD)


def print_encoded(result: "Encoded") -> None:
    counts, chunks = result.documents, result.chunks
    outcomes = ((name, getattr(counts, name)) for name in counts.__struct_fields__)
    say("documents  " + (", ".join(f"{n:,} {name}" for name, n in outcomes if n) or "none"))
    say(f"chunks     {chunks.encoded:,} encoded, {chunks.reused:,} reused")
    if result.tokens:
        rate = f"{result.tokens / result.seconds:,.0f} a second"
        say(f"read       {counted(result.tokens, 'token')} in {result.seconds:.1f} s, {rate}")
