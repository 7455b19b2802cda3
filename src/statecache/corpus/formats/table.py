"""CSV and TSV: each row is a document, with a line `column: value` for each filled cell."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice, takewhile
from typing import BinaryIO, NamedTuple, TextIO

from statecache.corpus.contents import (
    MAX_ROW_CHARS,
    Contents,
    Document,
    Options,
    Problem,
    Unreadable,
)
from statecache.corpus.decoding import as_text
from statecache.corpus.rows import ROW_TOO_LONG
from statecache.files import digest

SEPARATORS = "\t,;|"
SAMPLE_ROWS = 100
SAMPLE_CHARS = 1_000_000
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)  # Excel's convention


class _Row(NamedTuple):
    line: int
    cells: list[str]  # up to the last that is filled
    width: int  # with the empty cells after that
    problem: str | None
    is_spaced: bool  # a space follows each separator, as in prose


def read(stream: BinaryIO, options: Options) -> Contents:
    csv.field_size_limit(2 * MAX_ROW_CHARS)  # so that our own limit is met first
    text = as_text(stream.read(), options.encoding)
    if declared := _DECLARED_SEPARATOR.fullmatch(text.readline(10)):
        rows = _rows(text, declared[1], first_line=2)
    else:
        rows = _rows(text, _separator(text))
    sample = list(islice(rows, SAMPLE_ROWS))
    if not sample:
        return
    titles = _titles(sample)
    header, *first_rows = sample[len(titles) :]
    if problem := next((row.problem for row in (*titles, header) if row.problem), None):
        raise Unreadable(problem)
    title = " ".join(cell for row in titles for cell in row.cells if cell)
    metadata = json.dumps({"title": title}) if title else None
    names = [" ".join(cell.lower().split()) for cell in header.cells]
    for row in chain(first_rows, rows):
        if row.problem:
            yield Problem(row.problem)
        elif len(row.cells) > header.width:
            yield Problem(
                f"line {row.line}: the row has {len(row.cells)} cells, but the header on line "
                f"{header.line} has {header.width}; quote cells that hold the separator"
            )
        elif row.cells != header.cells:  # joined files repeat it
            yield _document(row, names, metadata)


def _document(row: _Row, names: list[str], metadata: str | None) -> Document:
    filled = [
        (names[at] if at < len(names) and names[at] else f"column {at + 1}", cell)
        for at, cell in enumerate(row.cells)
        if cell
    ]
    text = "\n".join(f"{name}: {cell}" for name, cell in filled)
    return Document(text, digest(dict(filled).get("id", text)), row.line, metadata)


def _rows(lines: Iterable[str], separator: str, first_line: int = 1) -> Iterator[_Row]:
    """Those that are not empty."""
    line, length = first_line, 0
    taken: list[str] = []

    def take() -> Iterator[str]:
        nonlocal length
        for text in lines:
            if (length := length + len(text)) > MAX_ROW_CHARS:
                raise Unreadable(f"line {line}: {ROW_TOO_LONG}")
            taken.append(text)
            yield text

    for cells in csv.reader(take(), delimiter=separator, skipinitialspace=True):
        width, problem = len(cells), None
        if len(taken) > 1 and not _is_well_quoted(taken, separator):
            problem = f"lines {line} to {line + len(taken) - 1}: a quote is left open; close it"
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            is_spaced = taken[0].count(f"{separator} ") == width - 1
            yield _Row(line, cells, width, problem, is_spaced)
        line, length = line + len(taken), 0
        taken.clear()


def _is_well_quoted(lines: list[str], separator: str) -> bool:
    """A stray quote does little harm within a line, but one left open swallows the next rows."""
    try:
        next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True


def _separator(text: TextIO) -> str:
    """The one that gives the most rows the same width, and then the most columns.

    `csv.Sniffer` is misled by titles, decimal commas and prose.
    """
    text.seek(0)
    sample = text.readlines(SAMPLE_CHARS)
    text.seek(0)
    fits = {}
    for separator in SEPARATORS:
        widths = Counter(row.width for row in islice(_rows(sample, separator), SAMPLE_ROWS))
        width, rows = max(widths.items(), key=lambda item: item[::-1], default=(0, 0))
        # In a ragged table no width may be common, but a separator is still in most rows.
        split = widths.total() - widths[1]
        if 2 * split >= widths.total() > 0:
            fits[separator] = (rows if width > 1 else 0, split, width)
    best = [separator for separator, fit in fits.items() if fit == max(fits.values())]
    if len(best) > 1 and best[0] != "\t":  # a tab is never punctuation
        raise Unreadable(
            f'its separator could be "{best[0]}" or "{best[1]}"; '
            f"say which in a first line such as sep={best[1]}"
        )
    return best[0] if best else "\0"  # one column


def _titles(sample: list[_Row]) -> list[_Row]:
    """The rows above the header: titles, and labels that span groups of columns."""
    _, width = max((rows, width) for width, rows in Counter(r.width for r in sample).items())
    columns = max(len(row.cells) for row in sample if row.width == width)
    is_spaced = all(row.is_spaced for row in sample if row.width == width)

    def is_title(row: _Row) -> bool:
        filled = sum(map(bool, row.cells))
        if not row.cells[0]:  # pandas leaves the names of its index blank
            return filled == 1 and columns > 2
        return 2 * filled <= columns or (row.is_spaced and row.width < width and not is_spaced)

    return list(takewhile(is_title, sample[:-2]))
