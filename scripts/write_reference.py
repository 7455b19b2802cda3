"""Write docs/reference.md from the program's own help. A test fails while it is out of date."""

from pathlib import Path

import typer

from statecache.cli import COMMANDS, build_app

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
OPENING = """# Reference

The help of every command, as `scripts/write_reference.py` takes it from the program.
[commands.md](commands.md) explains the commands, and [settings.md](settings.md) the options and
their defaults.
"""


def reference() -> str:
    root = typer.main.get_command(build_app())
    parent = root.make_context("statecache", [], resilient_parsing=True, terminal_width=100)
    sections = [OPENING]
    for name in COMMANDS:
        context = root.commands[name].make_context(name, [], parent, resilient_parsing=True)
        sections.append(f"## {name}\n\n```text\n{context.get_help()}\n```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(reference())
