from typing import TYPE_CHECKING

from statecache.cli.options import ENGINE, Call, command
from statecache.cli.terminal import safe_name, say
from statecache.progress import counted

if TYPE_CHECKING:
    from statecache.maintain.repair import Repaired


@command("max_time", "wait", "model", "embedder", *ENGINE, "store")
def repair(call: Call) -> None:
    """Find all damage, and mend it from the stored text."""
    from statecache.ingest.budget import Budget
    from statecache.maintain import repair as library

    settings = call.overrides.resolve()
    budget = Budget(settings.max_time)
    result = library.repair(call.store, call.overrides, budget, call.reporter, settings.wait)
    call.report(result, _print_repaired)
    call.exit_unless(result.finished)


def _print_repaired(result: "Repaired") -> None:
    for damage in result.mended:
        say(safe_name(f"mended: {damage.path} {damage.reason}"))
    if not result.mended:
        say("found no damage")
    if result.encoded:
        say(f"encoded {counted(result.encoded, 'chunk')}")
