from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from statecache.cli.batch import answer_rows, opened_rows
from statecache.cli.options import ENGINE, Call, command
from statecache.cli.terminal import one_line, printing_to, safe, say, styled
from statecache.errors import Exit, UsageError

if TYPE_CHECKING:
    from statecache.query.choose import Chooser, Chosen


class _Row(msgspec.Struct):
    question: str
    choices: list[str] = []  # as the public sets call them
    options: list[str] = []
    context: str | list[str] | None = None


@command("model", "mask", "positions", *ENGINE, "store")
def choose(
    call: Call,
    question: Annotated[str | None, typer.Argument(metavar="[QUESTION]")] = None,
    options: Annotated[
        list[str] | None,
        typer.Option("-c", "--choice", metavar="OPTION", help="Give it at least twice."),
    ] = None,
    context: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="A passage to go by; repeatable.")
    ] = None,
    batch: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="JSON Lines with `question` and `choices` (- is stdin)."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("-o", metavar="FILE", help="Write there, whole or not at all.")
    ] = None,
) -> None:
    """Weigh a question's options, whatever their order.

    It needs a transformer: --model, or the store's. It retrieves nothing: give any passages with
    --context.
    """
    from statecache.query.choose import Chooser, check_choice

    if (question is None) == (batch is None) or (batch is not None and (options or context)):
        raise UsageError("give either a question with its options, or --batch FILE")
    if question is not None:
        check_choice(question, options or (), context or ())
    all_sound = True
    with ExitStack() as stack:
        if output:
            stack.enter_context(printing_to(output))
        rows = None if batch is None else stack.enter_context(opened_rows(batch))
        chooser = Chooser.open(call.store, call.overrides, call.reporter)
        if rows:
            all_sound = answer_rows(rows, lambda row: _choose_in(row, chooser), call.reporter)
        else:
            chosen = chooser.choose(str(question), options or (), context or ())
            call.show(chosen, _print_answer if call.quiet else _print_options)
    if not all_sound:
        raise typer.Exit(Exit.SOME_INPUT_BAD)


def _choose_in(fields: dict[str, Any], chooser: "Chooser") -> "Chosen":
    try:
        row = msgspec.convert(fields, _Row)
    except msgspec.ValidationError as error:
        raise UsageError(
            f"{error}: give texts as strings, and several as a list".replace("`", "")
        ) from error
    context = [row.context] if isinstance(row.context, str) else row.context or []
    return chooser.choose(row.question, row.choices or row.options, [*filter(None, context)])


def _print_answer(chosen: "Chosen") -> None:
    say(safe(chosen.answer))


def _print_options(chosen: "Chosen") -> None:
    for each in sorted(chosen.options, key=lambda each: -each.probability):
        line = f"{each.probability:6.1%}  {one_line(each.option)}"
        say(styled(line, bold=True) if each.option == chosen.answer else line)
