"""CSV and TSV: each row is a document."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import BinaryIO, TextIO

from statecache.corpus.contents import (
    MAX_ROW_CHARS,
    Contents,
    Options,
    Unreadable,
)
from statecache.corpus.decoding import as_text
from statecache.corpus.formats.grid import SAMPLE_ROWS, Row, documents
from statecache.corpus.rows import ROW_TOO_LONG

SEPARATORS = "\t,;|"
SAMPLE_CHARS = 1_000_000
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)  # Excel's convention


def read(stream: BinaryIO, options: Options) -> Contents:
    csv.field_size_limit(2 * MAX_ROW_CHARS)  # so that our own limit is met first
    text = as_text(stream.read(), options.encoding)
    if declared := _DECLARED_SEPARATOR.fullmatch(text.readline(10)):
        rows = _rows(text, declared[1], first_line=2)
    else:
        rows = _rows(text, _separator(text))
    yield from documents(rows)


def _rows(lines: Iterable[str], separator: str, first_line: int = 1) -> Iterator[Row]:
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
        elif len(taken) > 1 and _are_rows(taken, separator, width):
            problem = (
                f"lines {line} to {line + len(taken) - 1}: quotes join what look like rows; "
                "put a cell that holds a quote in quotes, and double that one"
            )
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            is_spaced = taken[0].count(f"{separator} ") == width - 1
            yield Row(line, cells, width, problem, is_spaced)
        line, length = line + len(taken), 0
        taken.clear()


def _is_well_quoted(lines: list[str], separator: str) -> bool:
    """A stray quote does little harm within a line, but one left open swallows the next rows."""
    try:
        next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True


def _are_rows(lines: list[str], separator: str, width: int) -> bool:
    """Two stray quotes, such as marks for inches, may happen to close each other."""
    is_prose = separator != "\t" and any(f"{separator} " in line for line in lines)
    return width > 1 and not is_prose and all(it.count(separator) == width - 1 for it in lines)


def _separator(text: TextIO) -> str:
    """The one that gives the most rows the same width, and then the most columns.

    `csv.Sniffer` is misled by titles, decimal commas and prose.
    """
    text.seek(0)
    sample = text.readlines(SAMPLE_CHARS)
    text.seek(0)
    fits = {}
    for separator in SEPARATORS:
        rows_read = [*islice(_rows(sample, separator), SAMPLE_ROWS)]
        if separator in ",;" and _is_one_column(rows_read):
            continue
        widths = Counter(row.width for row in rows_read)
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


def _is_one_column(rows: list[Row]) -> bool:
    """Under a header of one cell, commas may be those of prose or of decimals."""
    split = [row for row in rows if row.width > 1]
    if not split or rows[0].width > 1:
        return False
    return all(row.is_spaced for row in split) or all(
        row.width == 2 and all(map(str.isdigit, row.cells)) for row in split
    )
