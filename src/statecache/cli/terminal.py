"""Printing. Documents, file names and answers are escaped, so they cannot control a terminal."""

import io
import json
import os
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from time import monotonic
from typing import Any, TextIO

import msgspec
import typer

from statecache.files import atomic_write
from statecache.progress import Advance, Reporter, human_time

# Control codes, the marks that reorder text, and the bytes of a name that is not UTF-8.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
INLINE_CODE = re.compile(r"`[^`]*`")
FIRST_LINE_S, MAX_LINE_GAP_S = 15.0, 600.0  # of progress, where stderr is no terminal


def safe(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def safe_name(name: str) -> str:
    return safe(name).replace("\n", r"\n")


def from_here(root: str, path: str) -> str:
    """A file's whole path, or the part below the working folder. Text from stdin has its name."""
    if re.search(r"/piped/[0-9a-f]{16}$", root):
        return safe_name(path)
    whole, here = Path(root, path), Path.cwd()
    return safe_name(str(whole.relative_to(here) if whole.is_relative_to(here) else whole))


def staleness(root: str, path: str) -> str:
    return "changed since" if os.path.exists(Path(root, path)) else "gone since"


def short_commits(text: str) -> str:
    """Of the Hub ids in it."""
    return re.sub(r"(@[0-9a-f]{8})[0-9a-f]{32}\b", r"\1", text)


def position(line: int | None, page: int | None) -> str:
    """To follow a path."""
    return f", page {page}" if page else f":{line}" if line else ""


def one_line(text: str) -> str:
    return safe(re.sub(r"[ \t\r\n]+", " ", text))


def wrapped(prose: str, width: int, indent: int = 0) -> list[str]:
    """Between words, but never within a `command`, which may be copied."""
    glued = INLINE_CODE.sub(lambda code: code[0].replace(" ", "\0"), prose)
    lines = textwrap.wrap(
        glued, width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )
    return [line.replace("\0", " ") for line in lines]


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
    _to_stderr(message, "error: ", fg="red", bold=True)


def print_table(rows: Iterable[Sequence[object]], *, header: bool = False) -> None:
    """Columns as wide as their contents; under a header, all but the first align right.

    Without one, the last column wraps.
    """
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for index, (first, *rest) in enumerate(cells):
        align = str.rjust if header else str.ljust
        line = "  ".join([first.ljust(widths[0]), *map(align, rest, widths[1:])]).rstrip()
        if header:
            say(line if index else styled(line, bold=True))
        else:
            say(_fitted(line, sys.stdout, indent=sum(width + 2 for width in widths[:-1])))


def _to_stderr(message: str, label: str = "", **style: Any) -> None:
    fitted = _fitted(label + safe_name(message), sys.stderr, indent=2)
    sys.stderr.write(fitted.replace(label, label and styled(label, sys.stderr, **style), 1) + "\n")


def _fitted(line: str, stream: TextIO, indent: int) -> str:
    """Wrapped, on a terminal only."""
    width = os.get_terminal_size(stream.fileno()).columns if stream.isatty() else 0
    if not indent < width < len(line):
        return line
    return "\n".join(wrapped(line, width, indent))


class TerminalReporter(Reporter):
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet

    def note(self, message: str) -> None:
        if not self._quiet:
            _to_stderr(message)

    def warn(self, message: str) -> None:
        _to_stderr(message, "warning: ", fg="yellow")

    @contextmanager
    def task(self, title: str, total: int | None, unit: str) -> Iterator[Advance]:
        if self._quiet:
            yield lambda amount: None
        elif sys.stderr.isatty():
            with _progress_bar(title, _Progress(total, unit)) as advance:
                yield advance
        else:
            yield _progress_log(title, _Progress(total, unit))


class _Progress:
    """The rate is the mean since the start, as work is done in batches."""

    def __init__(self, total: int | None, unit: str) -> None:
        self.total, self.done, self._unit, self._started = total, 0, unit, monotonic()

    def elapsed_s(self) -> float:
        return monotonic() - self._started

    def __str__(self) -> str:
        speed = self.done and self.done / self.elapsed_s()
        rate = f"{speed:,.{0 if speed >= 10 else 1}f} {self._unit}/s"
        if not self.total:
            return f"{self.done:,} {self._unit}, {rate}"
        left = f", {human_time(max(0, self.total - self.done) / speed)} left" if speed else ""
        return f"{100 * self.done // self.total}%, {rate}{left}"


def _progress_log(title: str, progress: _Progress) -> Advance:
    """A line now and then, ever more seldom, so that a night's log stays short."""
    due_s = FIRST_LINE_S

    def advance(amount: int) -> None:
        nonlocal due_s
        progress.done += amount
        if (elapsed_s := progress.elapsed_s()) >= due_s and progress.done != progress.total:
            _to_stderr(f"{title}: {progress}")
            due_s = elapsed_s + min(elapsed_s, MAX_LINE_GAP_S)

    return advance


@contextmanager
def _progress_bar(title: str, progress: _Progress) -> Iterator[Advance]:
    from rich.console import Console  # slow to import
    from rich.progress import BarColumn, Progress, TextColumn

    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=12),
        TextColumn("{task.fields[progress]}", "progress.data.speed"),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    task = bar.add_task(title, total=progress.total, progress=progress)

    def advance(amount: int) -> None:
        progress.done += amount
        bar.advance(task, amount)

    with bar:
        yield advance
