import io
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import msgspec
import typer

from statecache.cli.options import ANSWERING, ENGINE, RETRIEVAL, Call, command
from statecache.cli.sources import AnswerPrinter
from statecache.cli.terminal import print_json, printing_to
from statecache.errors import Exit, InputError, MissError, UsageError

if TYPE_CHECKING:
    from statecache.pipeline.answer import Answer


@command(
    *(*RETRIEVAL, "compose", *ANSWERING, "on_miss", "temperature", "seed"),
    *("model", "embedder", *ENGINE, "store"),
)
def query(
    call: Call,
    question: Annotated[str | None, typer.Argument(metavar="[QUESTION]")] = None,
    batch: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="JSON Lines with `question` (- is stdin), answered alike."
        ),
    ] = None,
    chunk: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Use these chunks, in this order; repeatable."),
    ] = None,
    trace: Annotated[
        bool,
        typer.Option("--trace", help="Print JSON, with token ids and first log-probabilities."),
    ] = False,
    attribute: Annotated[
        bool, typer.Option("--attribute", help="Measure how much the answer rests on each source.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option("-o", metavar="FILE", help="Write there, whole or not at all.")
    ] = None,
) -> None:
    """Answer a question from the stored states."""
    from statecache.pipeline.query import Answerer
    from statecache.pipeline.search import check_question
    from statecache.pipeline.setup import Setup
    from statecache.store.store import Store

    if (question is None) == (batch is None):
        raise UsageError("give either a question or --batch FILE")
    if attribute and call.choices.resolve().compose == "none":
        raise UsageError("--compose none uses no chunk: leave out --attribute")
    some_were_bad = False
    with ExitStack() as stack:
        if output:
            stack.enter_context(printing_to(output))
        if question is None:
            rows = (
                sys.stdin.buffer
                if batch == "-"
                else stack.enter_context(Path(str(batch)).open("rb"))
            )
        else:
            check_question(question)
        store = stack.enter_context(Store.reading(call.store, call.reporter.warn))
        answerer = Answerer(
            Setup(store, call.choices), call.reporter, chunk or (), many=bool(batch)
        )
        ask = partial(answerer.answer, trace=trace, attribute=attribute)
        if question is None:
            some_were_bad = _answer_batch(call, ask, cast(io.BufferedReader, rows))
        elif call.json or trace:
            print_json(ask(question))
        else:
            printer = AnswerPrinter(answerer.settings, call.reporter, passage=sys.stdout.isatty())
            answer = ask(question, on_text=printer.grow if sys.stdout.isatty() else None)
            printer.finish(answer, alone=call.quiet)
    if some_were_bad:
        raise typer.Exit(Exit.SOME_INPUT_BAD)


def _answer_batch(call: Call, ask: Callable[[str], "Answer"], rows: io.BufferedReader) -> bool:
    """A line out for each row in, bad rows too, so that the two files stay side by side."""
    from statecache.corpus.rows import read_rows

    some_were_bad = False
    for line, fields, problem in read_rows(rows, "question"):
        row_id = {"id": fields["id"]} if "id" in fields else {}
        try:
            if problem:
                raise UsageError(problem)
            print_json(row_id | msgspec.to_builtins(ask(fields["question"])))
        except (UsageError, MissError) as error:
            code = error.code if isinstance(error, MissError) else InputError.code
            message, some_were_bad = f"line {line}: {error}", True
            call.reporter.warn(message)
            print_json(row_id | {"error": {"code": code, "message": message}})
    return some_were_bad
