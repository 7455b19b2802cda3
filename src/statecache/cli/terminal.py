"""Printing. Text from documents, file names and models is shown, never obeyed."""

import io
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, TextIO

import msgspec
import typer

from statecache.files import atomic_write
from statecache.progress import Advance, Reporter

# Control codes, the marks that reorder text, and the bytes of a name that is not UTF-8.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def safe_name(name: str) -> str:
    return safe(name).replace("\n", r"\n")


def position(line: int | None, page: int | None) -> str:
    """To follow a path."""
    return f", page {page}" if page else f":{line}" if line else ""


def one_line(text: str) -> str:
    return safe(re.sub(r"[ \t\r\n]+", " ", text))


def styled(text: str, stream: TextIO | None = None, **style: Any) -> str:
    in_colour = (stream or sys.stdout).isatty() and not os.environ.get("NO_COLOR")
    return typer.style(text, **style) if in_colour and os.environ.get("TERM") != "dumb" else text


def say(line: str = "", end: str = "\n") -> None:
    sys.stdout.write(line + end)
    sys.stdout.flush()


@contextmanager
def printing_to(path: Path) -> Iterator[None]:
    """The file appears whole or not at all, through any link. A device is simply written to."""
    is_special = path.exists() and not path.is_file()
    with path.open("wb") if is_special else atomic_write(path.resolve()) as file:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace")
        with redirect_stdout(text):
            yield
        text.detach()


def print_json(value: object) -> None:
    """ASCII, so that it is the same in any locale and inert on any terminal."""
    say(json.dumps(msgspec.to_builtins(value)))


def print_error(message: str) -> None:
    _to_stderr(message, label=styled("error: ", sys.stderr, fg="red", bold=True))


def print_table(rows: Iterable[Sequence[object]], *, header: bool = False) -> None:
    """Columns as wide as their contents; under a header, all but the first align right."""
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for index, (first, *rest) in enumerate(cells):
        align = str.rjust if header else str.ljust
        line = "  ".join([first.ljust(widths[0]), *map(align, rest, widths[1:])]).rstrip()
        say(styled(line, bold=True) if header and index == 0 else line)


def _to_stderr(message: str, label: str = "") -> None:
    sys.stderr.write(label + safe_name(message) + "\n")


class TerminalReporter(Reporter):
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet

    def note(self, message: str) -> None:
        if not self._quiet:
            _to_stderr(message)

    def warn(self, message: str) -> None:
        _to_stderr(message, label=styled("warning: ", sys.stderr, fg="yellow"))

    @contextmanager
    def task(self, title: str, total: int | None, unit: str) -> Iterator[Advance]:
        if self._quiet or not sys.stderr.isatty():
            yield lambda amount: None
            return
        from statecache.cli.progress_bar import progress_bar

        with progress_bar(title, total, unit) as advance:
            yield advance
