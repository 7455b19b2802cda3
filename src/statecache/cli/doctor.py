import typer

from statecache.cli.options import ENGINE, Call, command
from statecache.cli.terminal import print_json, print_table, short_commits
from statecache.errors import Exit


@command("model", *ENGINE, "store")
def doctor(call: Call) -> None:
    """Show the back end, and check that the model is there and sound."""
    from statecache.maintain.doctor import examine

    report = examine(call.store, call.overrides)
    if call.json:
        print_json(report)
    else:
        shown = (check for check in report.checks if not (call.quiet and check.ok))
        print_table(("ok" if c.ok else "FAILED", c.name, short_commits(c.detail)) for c in shown)
    if not report.ok:
        raise typer.Exit(Exit.FAILED)
