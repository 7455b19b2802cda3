"""Making a model: `train` and `calibrate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from statecache.cli.options import ENGINE, Assignments, Call, command, parse_assignments
from statecache.cli.terminal import safe, safe_name, say
from statecache.errors import Exit, needing_extra
from statecache.progress import counted, human_bytes

if TYPE_CHECKING:
    from statecache.train.loop import Trained


@command(
    "model",
    "max_time",
    "threads",
    "device",
    "precision",
    everyday=("output", "data", "model", "max_time"),
)
def train(
    call: Call,
    recipe: Annotated[Path, typer.Argument(metavar="RECIPE", help="A TOML file.")],
    output: Annotated[
        Path, typer.Option("-o", metavar="DIR", help="The folder to write the model to.")
    ],
    data: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The folder of the recipe's sources, if not this one."),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Random seed, in place of the recipe's.")
    ] = None,
    assignments: Assignments = None,
) -> None:
    """Train or fine-tune a model from a recipe.

    It needs the `torch` extra. Run the same command again to resume from the last checkpoint.
    """
    from statecache.train.recipe import read_recipe

    flags = {"model": call.overrides.flags.get("model"), "seed": seed}
    overrides = parse_assignments(assignments) | {k: v for k, v in flags.items() if v is not None}
    plan = read_recipe(recipe, overrides)
    # A configured precision is meant for answering, and may be one that nothing can train in.
    settings = call.overrides.with_flags(precision=call.overrides.flags.get("precision")).resolve()

    with needing_extra("torch"):  # after the recipe is checked, as torch is slow to import
        from statecache.train import loop

    result = loop.train(plan, data or Path(), output, settings, call.reporter, settings.max_time)
    call.report(result, _print_trained)
    if result.steps_left:
        raise typer.Exit(Exit.WORK_LEFT)


def _print_trained(result: "Trained") -> None:
    if result.steps_left:
        say(f"stopped with {counted(result.steps_left, 'step')} left; run it again to resume")
    else:
        say(safe(f"wrote the model to {result.model}; use it with --model"))


@command("model", *ENGINE, "store")
def calibrate(
    call: Call,
    output: Annotated[Path, typer.Option("-o", metavar="FILE", help="The file to write.")],
) -> None:
    """Calibrate the auto codec for a model, on this store's text.

    Saved as calibration.safetensors in the model's folder, it is used for corpora that are too
    small to calibrate on. The store is not changed.
    """
    from statecache.ingest.calibrate import write_calibration

    result = write_calibration(call.store, output, call.overrides, call.reporter)
    line = f"wrote {safe_name(result.path)}; a state takes {human_bytes(result.state_bytes)}"
    call.report(result, lambda _: say(line))
