from statecache.cli.options import Call, command
from statecache.cli.terminal import say
from statecache.progress import human_bytes


@command("max_time", "wait", "store")
def gc(call: Call) -> None:
    """Give back the space of removed text and its states."""
    from statecache.ingest.budget import Budget
    from statecache.maintain.remove import collect

    settings = call.overrides.resolve()
    result = collect(call.store, Budget(settings.max_time), call.reporter, settings.wait)
    freed, total = human_bytes(result.freed_bytes), human_bytes(result.total_bytes)
    call.report(result, lambda _: say(f"freed {freed}; the store takes {total}"))
    call.exit_unless(result.finished)
