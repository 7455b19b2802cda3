import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from statecache.answer import MAX_QUESTION_CHARS, check_question
from statecache.cli.batch import answer_rows, opened_rows
from statecache.cli.options import ANSWERING, ENGINE, RETRIEVAL, Call, command
from statecache.cli.sources import AnswerPrinter
from statecache.cli.terminal import print_json, printing_to
from statecache.errors import Exit, UsageError


@command(
    *(*RETRIEVAL, "compose", *ANSWERING, "on_miss", "temperature", "seed"),
    *("model", "embedder", *ENGINE, "store", "server"),
)
def query(
    call: Call,
    question: Annotated[
        str | None, typer.Argument(metavar="[QUESTION]", help="In quotes; - is stdin.")
    ] = None,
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
    if (question is None) == (batch is None):
        raise UsageError("give either a question or --batch FILE")
    if question == "-":
        piped = sys.stdin.buffer.read(8 * MAX_QUESTION_CHARS)  # enough to be refused
        question = piped.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
    all_sound = True
    with ExitStack() as stack:
        if output:
            stack.enter_context(printing_to(output))
        if question is None:
            rows = stack.enter_context(opened_rows(str(batch)))
        else:
            check_question(question)
        cache, options = call.reach(many=question is None), {"chunks": chunk or (), **call.options}
        settings = cache.load(**options)
        ask = partial(cache.query, trace=trace, attribute=attribute, **options)
        if question is None:
            all_sound = answer_rows(rows, lambda row: ask(row["question"]), call.reporter)
        elif call.json or trace:
            print_json(ask(question))
        else:
            printer = AnswerPrinter(settings, call.reporter)
            # An answer that may yet be declined comes whole, and can then be fitted to the screen.
            grows = sys.stdout.isatty() and not settings.min_confidence
            answer = ask(question, on_text=printer.grow if grows else None)
            printer.finish(answer, alone=call.quiet)
    if not all_sound:
        raise typer.Exit(Exit.SOME_INPUT_BAD)
