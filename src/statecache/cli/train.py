import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from statecache.cli.options import Assignments, Call, command, parse_assignments
from statecache.cli.terminal import safe, say
from statecache.errors import Exit, UsageError
from statecache.progress import counted

if TYPE_CHECKING:
    from statecache.train.loop import Trained

SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


@command("model", "threads", "device")
def train(
    call: Call,
    recipe: Annotated[Path, typer.Argument(metavar="RECIPE", help="A TOML file.")],
    output: Annotated[Path, typer.Option("-o", metavar="DIR", help="Where the model goes.")],
    data: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder of the recipe's sources.")
    ] = Path(),
    seed: Annotated[int | None, typer.Option(metavar="N")] = None,
    max_time: Annotated[
        str | None, typer.Option(metavar="TIME", help="Stop at a checkpoint after, say, 4h.")
    ] = None,
    assignments: Assignments = None,
) -> None:
    """Train a model to answer from composed states.

    Run the same command again to go on from its last checkpoint.
    """
    from statecache.train.recipe import read_recipe

    flags = {"model": call.choices.flags.get("model"), "seed": seed}
    overrides = parse_assignments(assignments) | {k: v for k, v in flags.items() if v is not None}
    plan = read_recipe(recipe, overrides)
    max_time_s = math.inf if max_time is None else _seconds(max_time)

    from statecache.train import loop  # after the recipe is checked, as torch is slow to import

    result = loop.train(plan, data, output, call.choices.resolve(), call.reporter, max_time_s)
    if call.json or not call.quiet:
        call.show(result, _print_trained)
    if result.steps_left:
        raise typer.Exit(Exit.WORK_LEFT)


def _seconds(duration: str) -> float:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", duration):
        return float(match[1]) * SECONDS_IN[match[2]]
    raise UsageError(f"--max-time cannot be {duration!r}: write it like 90s, 30m or 4h")


def _print_trained(result: "Trained") -> None:
    if result.steps_left:
        say(f"stopped with {counted(result.steps_left, 'step')} left; run it again to go on")
    else:
        say(safe(f"wrote the model to {result.model}; use it with --model"))
