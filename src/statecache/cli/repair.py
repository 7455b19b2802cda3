from typing import TYPE_CHECKING

from statecache.cli.options import ENGINE, Call, command
from statecache.cli.terminal import safe_name, say
from statecache.progress import counted

if TYPE_CHECKING:
    from statecache.pipeline.repair import Repaired


@command("max_time", "wait", "model", "embedder", *ENGINE, "store")
def repair(call: Call) -> None:
    """Find all damage, and mend it from the stored text."""
    from statecache.pipeline import repair as pipeline
    from statecache.pipeline.budget import Budget

    settings = call.choices.resolve()
    budget = Budget(settings.max_time)
    result = pipeline.repair(call.store, call.choices, budget, call.reporter, settings.wait)
    call.report(result, _print_repaired)
    call.exit_unless(result.finished)


def _print_repaired(result: "Repaired") -> None:
    for damage in result.mended:
        say(safe_name(f"mended: {damage.path} {damage.reason}"))
    if not result.mended:
        say("found no damage")
    if result.encoded:
        say(f"encoded {counted(result.encoded, 'chunk')}")
