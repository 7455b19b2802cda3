"""Write docs/reference.md, and the tables of docs/settings.md, from the program itself.

A test fails while either is out of date.
"""

import json
import math
import re
from pathlib import Path

import msgspec
import msgspec.inspect as kinds
import typer

from statecache.cli import COMMANDS, build_app
from statecache.cli.described import GROUPS
from statecache.settings import Settings, flag_name

DOCS = Path(__file__).parents[1] / "docs"
OPENING = """# Reference

The help of every command, as `scripts/write_reference.py` takes it from the program.
[commands.md](commands.md) explains the commands, and [settings.md](settings.md) the options and
their defaults.
"""
ROOT = typer.main.get_command(build_app())
FLAGS = {flag for command in ROOT.commands.values() for it in command.params for flag in it.opts}
FIELDS = {field.name: field for field in kinds.type_info(Settings).fields}


def pages() -> dict[Path, str]:
    return {DOCS / "reference.md": reference(), DOCS / "settings.md": settings()}


def reference() -> str:
    parent = ROOT.make_context("statecache", [], resilient_parsing=True, terminal_width=100)
    sections = [OPENING]
    for name in COMMANDS:
        context = ROOT.commands[name].make_context(name, [], parent, resilient_parsing=True)
        sections.append(f"## {name}\n\n```text\n{context.get_help()}\n```\n")
    return "\n".join(sections)


def settings() -> str:
    """The page as it is, with a new table in place of the first under each group's heading."""
    page = (DOCS / "settings.md").read_text()
    for heading, group in GROUPS.items():
        rows = [row(name, description) for name, (_, description) in group.items()]
        table = "".join(["| setting | default | values | |\n|---|---|---|---|\n", *rows])
        start, end = re.search(rf"(?ms)^## {heading}$.*?^((\|[^\n]*\n)+)", page).span(1)
        page = page[:start] + table + page[end:]
    return page


def row(name: str, description: str) -> str:
    default = FIELDS[name].default
    is_unset = default in (None, "", (), math.inf, msgspec.NODEFAULT)
    shown = "" if is_unset else f"`{json.dumps(default)}`"
    mark = "" if flag_name(name) in FLAGS else "†"
    return f"| `{name}`{mark} | {shown} | {values(FIELDS[name].type)} | {description} |\n"


def values(kind: kinds.Type) -> str:
    match kind:
        case kinds.UnionType(types=[first, *_]):
            return values(first)
        case kinds.LiteralType(values=words):
            return ", ".join(f"`{word}`" for word in words)
        case kinds.IntType() | kinds.FloatType():
            limits = {"≥": kind.ge, ">": kind.gt, "≤": kind.le, "<": kind.lt}
            return ", ".join(f"{sign} {it:g}" for sign, it in limits.items() if it is not None)
    return ""


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
