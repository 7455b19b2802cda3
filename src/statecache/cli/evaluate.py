from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
import typer

from statecache.cli import options
from statecache.cli.options import ANSWERING, ENCODING, ENGINE, Assignments, Call, command
from statecache.cli.terminal import print_table
from statecache.config import check_settings
from statecache.files import atomic_write

if TYPE_CHECKING:
    from statecache.measure.squad import Evaluation


@command(*ENCODING, "retriever", *ANSWERING, *ENGINE)
def evaluate(
    call: Call,
    task: Annotated[Literal["squad"], typer.Argument(metavar="TASK", help="squad")],
    data: Annotated[
        Path, typer.Option(metavar="PATH", help="The set's file, or a folder above it.")
    ],
    methods: Annotated[
        str | None, typer.Option("--compose", metavar="A,B", help="A row for each method.")
    ] = None,
    sizes: Annotated[
        str | None, typer.Option("-k", metavar="N,M", help="A row for each k.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Ask a random N of the questions.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="For drawing them.")] = 0,
    output: Annotated[
        Path | None, typer.Option("-o", metavar="DIR", help="Also write TASK.json there.")
    ] = None,
    assignments: Assignments = None,
) -> None:
    """Measure exact match and F1, with real retrieval."""
    from statecache.measure import squad

    lists: list[list[dict[str, object]]] = [
        [check_settings({name: value}, "the list") for value in given.split(",")] if given else [{}]
        for name, given in (("compose", methods), ("k", sizes))
    ]
    variants = [method | size for method, size in product(*lists)]
    overrides = check_settings(options.parse_assignments(assignments), "--set")
    if output:
        output.mkdir(parents=True, exist_ok=True)
    choices = call.choices.with_flags(**overrides)
    result = squad.evaluate(data, choices, variants, limit, seed, call.reporter)
    if output:
        with atomic_write(output / f"{task}.json") as file:
            file.write(msgspec.json.encode(result))
    call.show(result, _print_evaluation)


def _print_evaluation(result: "Evaluation") -> None:
    header = ("compose", "k", "questions", "exact", "F1", "recall", "tokens read")
    rows = (
        (
            r.compose,
            r.k,
            r.questions,
            *(f"{x:.1f}" for x in (r.exact_match, r.f1, r.recall, r.tokens_read)),
        )
        for r in result.rows
    )
    print_table([header, *rows], header=True)
