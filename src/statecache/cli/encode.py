"""`encode`."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import astuple

from statecache.cli.help import Heading
from statecache.cli.options import ENCODING, ENGINE, Call, command
from statecache.cli.terminal import from_here, say
from statecache.errors import Exit, UsageError
from statecache.files import as_paths
from statecache.progress import counted
from statecache.store.location import require_own

if TYPE_CHECKING:
    from statecache.ingest.encode import Encoded
    from statecache.ingest.left_out import LeftOut

STDIN = "-"


@command(
    *(*ENCODING, "include", "exclude", "text_field", "encoding"),
    *("max_state_size", "max_time", "wait", "strict", "ray", "workers", *ENGINE, "store"),
    everyday=("include", "exclude", "model", "dry_run", "rebuild", "store"),
)
def encode(
    call: Call,
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH]...", help="Files or folders to add; - is stdin."),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(
            "--name",
            metavar="FILE",
            help="A file name for stdin; its suffix gives the format.",
            rich_help_panel=Heading.FILES,
        ),
    ] = None,
    rebuild: Annotated[
        bool,
        typer.Option(
            "--rebuild", help="Encode again with another model, embedder, codec or chunk size."
        ),
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be done, and change nothing.")
    ] = False,
    stamp: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Touch this file when the store's contents change.",
            rich_help_panel=Heading.LONG_RUNS,
        ),
    ] = None,
) -> None:
    """Add files to the store, and bring it up to date.

    Each PATH is remembered, and whatever has changed under any remembered path is encoded: split
    into chunks, and read by the model, whose state is stored for each chunk.

    It reads text, code, PDF, office files, web pages, books, mail, tables and JSON. In a folder it
    skips keys, credentials, links that lead outside and what git ignores; --dry-run lists them.
    """
    from statecache.ingest.encode import Options, encode
    from statecache.ingest.sources import spooled

    settings, is_piped = call.overrides.resolve(), STDIN in (paths or ())
    if name is not None and not is_piped:
        raise UsageError("--name applies only to stdin: give - as a path, or leave it out")
    if is_piped and dry_run:
        raise UsageError("--dry-run would use up stdin: save that to a file first")
    if not call.names_store:
        require_own(call.store)
    named = as_paths([path for path in paths or () if path != STDIN])
    with ExitStack() as stack:
        spool = spooled(sys.stdin.buffer, name, settings) if is_piped else None
        options = Options.of(
            call.overrides,
            spool=stack.enter_context(spool) if spool else None,
            rebuild=rebuild,
            dry_run=dry_run,
            stamp=stamp,
        )
        result = encode(call.store, named, call.overrides, call.reporter, options)
    call.report(result, print_encoded)
    call.exit_unless(result.finished)
    if any(failure.new or settings.strict for failure in result.failed):
        raise typer.Exit(Exit.SOME_INPUT_BAD)


def print_encoded(result: "Encoded") -> None:
    counts, chunks = result.documents, result.chunks
    _print_left_out(result.left_out)
    outcomes = ((name, getattr(counts, name)) for name in counts.__struct_fields__)
    say("documents  " + (", ".join(f"{n:,} {name}" for name, n in outcomes if n) or "none"))
    rest = ((chunks.pending, "pending"), (chunks.capped, "over the size limit"))
    without = "".join(f", {n:,} {why}" for n, why in rest if n)
    say(f"chunks     {chunks.encoded:,} encoded, {chunks.reused:,} reused{without}")
    if result.tokens:
        rate = f"{result.tokens / result.seconds:,.0f} a second"
        say(f"read       {counted(result.tokens, 'token')} in {result.seconds:.1f} s, {rate}")


def _print_left_out(left_out: "LeftOut") -> None:
    from statecache.ingest.left_out import REASONS

    for root, path, reason in map(astuple, left_out.paths or ()):
        say(f"{from_here(root, path)}{'/' * path.endswith('/')}: {REASONS[reason].why}")
    if reasons := [f"{n:,} {REASONS[it].label}" for it, n in left_out.reasons.items()]:
        hint = " (--dry-run lists them)" * (left_out.paths is None)
        say(f"left out   {', '.join(reasons)}{hint}")
