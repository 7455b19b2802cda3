"""The command line: parse, call the library, print. Heavy imports wait until a command runs."""

import os
import sys
from contextlib import suppress
from typing import Annotated, NoReturn

import typer

from statecache import __version__
from statecache.cli import bench, demo, doctor, encode, evaluate, query, rm, search, status, train
from statecache.cli.terminal import print_error, print_json
from statecache.errors import Exit, StatecacheError, UsageError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for name, function in {
    "encode": encode.encode,
    "query": query.query,
    "search": search.search,
    "status": status.status,
    "rm": rm.rm,
    "demo": demo.demo,
    "doctor": doctor.doctor,
    "train": train.train,
    "eval": evaluate.evaluate,
    "bench": bench.bench,
}.items():
    app.command(name)(function)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Read a corpus once, then answer questions from its cached Mamba-2 states."""
    if version:
        typer.echo(f"statecache {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help(), err=True)
        raise typer.Exit(Exit.USAGE)


def main() -> NoReturn:
    try:
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        exit_code = app(prog_name="statecache", standalone_mode=False) or Exit.DONE
        if exit_code == Exit.INTERRUPTED:  # typer has caught the KeyboardInterrupt
            raise _Interrupted("interrupted; what was finished is kept")
    except Exception as error:
        if _was_given("--debug"):
            import traceback

            traceback.print_exc()
        failure = _explain(error)
        print_error(str(failure))
        if _was_given("--json"):
            with suppress(OSError):  # stdout may be what failed
                print_json({"error": {"code": failure.code, "message": str(failure)}})
        exit_code = failure.exit_code
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try to flush it again
    sys.exit(int(exit_code))


class _Interrupted(StatecacheError):
    code = "interrupted"
    exit_code = Exit.INTERRUPTED


def _explain(error: Exception) -> StatecacheError:
    if isinstance(error, StatecacheError):
        return error
    if isinstance(error, typer.TyperException):
        return UsageError(f"{error.format_message().rstrip('.')}; see --help")
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        return StatecacheError(
            f"{where}{error.strerror or error}; check the path, its permissions and the free space"
        )
    return StatecacheError(f"unexpected {type(error).__name__}: {error}; --debug shows where")


def _was_given(flag: str) -> bool:
    """Asked of the raw arguments, as parsing them may be what failed."""
    arguments = [*sys.argv[1:], "--"]
    return flag in arguments[: arguments.index("--")]
