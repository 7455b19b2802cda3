from pathlib import Path
from typing import Annotated

import typer

from statecache.cli.options import Assignments, Call, command, parse_assignments
from statecache.cli.terminal import safe, say


@command("model", "threads", "device")
def train(
    call: Call,
    recipe: Annotated[Path, typer.Argument(metavar="RECIPE", help="A TOML file.")],
    output: Annotated[Path, typer.Option("-o", metavar="DIR", help="Where the model goes.")],
    data: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder of the recipe's files.")
    ] = Path(),
    seed: Annotated[int | None, typer.Option(metavar="N")] = None,
    assignments: Assignments = None,
) -> None:
    """Train a model to answer from composed states.

    Run the same command again to go on from its last checkpoint.
    """
    from statecache.train.recipe import read_recipe

    flags = {"model": call.choices.flags.get("model"), "seed": seed}
    overrides = parse_assignments(assignments) | {k: v for k, v in flags.items() if v is not None}
    plan = read_recipe(recipe, overrides)

    from statecache.train import loop  # after the recipe is checked, as torch is slow to import

    result = loop.train(plan, data, output, call.choices.resolve(), call.reporter)
    if call.json or not call.quiet:
        call.show(result, lambda _: say(safe(f"wrote the model to {output}; use it with --model")))
