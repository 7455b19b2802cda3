from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from statecache.cli.options import Assignments, Call, command, parse_assignments
from statecache.cli.terminal import safe, say
from statecache.errors import Exit
from statecache.progress import counted

if TYPE_CHECKING:
    from statecache.train.loop import Trained


@command("model", "max_time", "threads", "device", "precision")
def train(
    call: Call,
    recipe: Annotated[Path, typer.Argument(metavar="RECIPE", help="A TOML file.")],
    output: Annotated[Path, typer.Option("-o", metavar="DIR", help="Where the model goes.")],
    data: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder of the recipe's sources.")
    ] = Path(),
    seed: Annotated[int | None, typer.Option(metavar="N")] = None,
    assignments: Assignments = None,
) -> None:
    """Train a model to answer from composed states, or to choose.

    Run the same command again to go on from its last checkpoint.
    """
    from statecache.train.recipe import read_recipe

    flags = {"model": call.overrides.flags.get("model"), "seed": seed}
    overrides = parse_assignments(assignments) | {k: v for k, v in flags.items() if v is not None}
    plan = read_recipe(recipe, overrides)
    # A standing precision is meant for answering, and may be one that nothing can train in.
    settings = call.overrides.with_flags(precision=call.overrides.flags.get("precision")).resolve()

    from statecache.train import loop  # after the recipe is checked, as torch is slow to import

    result = loop.train(plan, data, output, settings, call.reporter, settings.max_time)
    call.report(result, _print_trained)
    if result.steps_left:
        raise typer.Exit(Exit.WORK_LEFT)


def _print_trained(result: "Trained") -> None:
    if result.steps_left:
        say(f"stopped with {counted(result.steps_left, 'step')} left; run it again to go on")
    else:
        say(safe(f"wrote the model to {result.model}; use it with --model"))
