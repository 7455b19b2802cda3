from pathlib import Path
from typing import Annotated

import typer

from statecache.cli.options import ENGINE, Call, command
from statecache.cli.terminal import safe_name, say
from statecache.progress import human_bytes


@command("model", *ENGINE, "store")
def calibrate(
    call: Call,
    output: Annotated[Path, typer.Option("-o", metavar="FILE", help="The file to write.")],
) -> None:
    """Give a model a calibration of its own, from this store's text.

    As calibration.safetensors in the model's folder, it serves corpora that are too small to
    calibrate on. The store is not changed.
    """
    from statecache.ingest.calibrate import write_own

    result = write_own(call.store, output, call.overrides, call.reporter)
    line = f"wrote {safe_name(result.path)}; a state takes {human_bytes(result.state_bytes)}"
    call.report(result, lambda _: say(line))
