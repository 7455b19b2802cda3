"""Tables, and CSV and TSV: each row is a document, with a line `column: value` for each cell."""

import csv
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, groupby, islice, pairwise, takewhile, zip_longest
from operator import itemgetter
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
from statecache.corpus.outline import TITLE_CHARS, TITLE_SEPARATOR
from statecache.corpus.rows import ROW_TOO_LONG
from statecache.files import digest

SAMPLE_ROWS = 100
LOOKAHEAD_ROWS = 12  # after a blank row, to tell whether another table begins
LONG_ROW_CHARS = 500  # such a row may be cut, and its later chunks need its title too
# A year is as often the name of a column.
_VALUE = re.compile(r"(?!(?:19|20)\d\d$)[-+($€£ ]*\d[\d.,' ]*[%$€£) ]*")
_YEAR = re.compile(r"(?:19|20)\d\d")
_FIGURE = re.compile(r"[-+($€£ ]*\d")  # how a number, a date or a measure begins
_NO_FIGURE = "absent|cancel+ed|closed|free|missing|n/?a|nan|nil|none|null|pending|tb[acd]|unknown"
_NAME = re.compile(rf"(?!(?:{_NO_FIGURE})$)\W?[^\W\d]", re.IGNORECASE)

SEPARATORS = "\t,;|"
SAMPLE_CHARS = 1_000_000
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)  # Excel's convention


class Row(NamedTuple):
    line: int
    cells: list[str]  # up to the last that is filled
    width: int  # with the empty cells after that
    problem: str | None = None
    is_spaced: bool = False  # a space follows each separator, as in prose
    follows_blank: bool = False
    is_bold: bool = False

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def has_value(self) -> bool:
        """So it is hardly a header."""
        return any(map(_VALUE.fullmatch, self.cells))


def documents(rows: Iterator[Row], sheet: str | None = None) -> Contents:
    for _, table in groupby(_with_table_numbers(rows), itemgetter(0)):
        yield from _table_documents(map(itemgetter(1), table), sheet)


def _with_table_numbers(rows: Iterator[Row]) -> Iterator[tuple[int, Row]]:
    """People put one table under another, but they also part a table's groups by blank rows."""
    ahead: deque[Row] = deque()
    number, sample, table, described = 0, list[Row](), None, 0
    while row := ahead.popleft() if ahead else next(rows, None):
        if row.follows_blank and len(sample) > 1:
            ahead.extend(islice(rows, LOOKAHEAD_ROWS - len(ahead)))
            if candidate := _candidate([row, *ahead]):
                if described != len(sample):
                    table, described = _Table(sample), len(sample)
                if table and table.ends_before(*candidate):
                    number, sample, described = number + 1, [], 0
        if len(sample) < SAMPLE_ROWS:
            sample.append(row)
        yield number, row


def _candidate(rows: list[Row]) -> tuple[bool, Row, list[Row]] | None:
    """If these could begin a table: whether it has a title, its header, and its first rows."""
    at = len([*takewhile(lambda row: row.filled == 1, rows)])
    body = [*takewhile(lambda row: not row.follows_blank, rows[at + 1 :])]
    if not body or rows[at].has_value:
        return None
    return at > 0, rows[at], body


class _Table:
    """What the first rows of a table say of the rest."""

    def __init__(self, sample: list[Row]) -> None:
        _, header, self._rows = _split_header(sample)
        self._header, self._columns = header[-1], _columns(self._rows)
        self._is_grid = sum(row.filled > 1 for row in sample) > 1  # more than titles and a header
        self._length = max(len(row.cells) for row in (*header, *self._rows))

    def ends_before(self, has_title: bool, header: Row, body: list[Row]) -> bool:
        """Whether `header` is that of another table, and no row of this one."""
        old, rows = self._header, self._rows
        if not (rows and self._is_grid) or header.problem:
            return False
        if header.cells == old.cells:
            return has_title
        if len({*filter(None, header.cells)}) < header.filled:
            return False  # columns have distinct names
        has_figures = len(rows) > 1 and any(map(_are_figures, self._columns))
        if 2 * self._length <= len(header.cells) and not has_figures:
            return False  # a few labelled values above a wide table are its title
        if header.is_bold and not (rows[-1].is_bold or body[0].is_bold):
            return True

        has_years = sum(bool(_YEAR.fullmatch(name)) for name in header.cells) > 1
        is_wider = len(header.cells) > self._length
        # A CSV row has a separator for each column, filled or not.
        is_narrower = max(it.width for it in (header, *body)) < min(old.width, rows[-1].width)
        is_header = is_wider or (is_narrower and len(body) > 1)
        columns = zip_longest(header.cells, old.cells, self._columns, _columns(body), fillvalue="")
        for name, old_name, above, below in (column for column in columns if column[0]):
            is_year = has_years and _YEAR.fullmatch(name)
            if name in above or name in below or (_FIGURE.match(name) and not is_year):
                return False
            if name == old_name:
                is_header = True
            elif is_year:
                is_header |= not any(map(_YEAR.fullmatch, (*above, *below)))
            elif _NAME.match(name):
                was_figures, is_figures = _are_figures(above), _are_figures(below)
                # Among figures it may stand in place of one, unless it is written as a name is.
                is_like_old = name[0].isupper() == old_name[:1].isupper()
                is_header |= was_figures != is_figures or (was_figures and is_like_old)
        return is_header


def _columns(rows: list[Row]) -> list[set[str]]:
    return [{*cells} - {""} for cells in zip_longest(*(row.cells for row in rows), fillvalue="")]


def _are_figures(column: Collection[str]) -> bool:
    return bool(column) and all(map(_FIGURE.match, column))


def _table_documents(rows: Iterator[Row], sheet: str | None) -> Contents:
    sample = list(islice(rows, SAMPLE_ROWS))
    titles, header, first_rows = _split_header(sample)
    if problem := next((row.problem for row in (*titles, *header) if row.problem), None):
        raise Unreadable(problem)

    def document(text: str, identity: str, line: int, title: str = "") -> Document:
        key = digest(identity) if sheet is None else digest(sheet, identity)
        title = TITLE_SEPARATOR.join(filter(None, (sheet, title)))
        return Document(text, key, line).with_metadata(title=title, sheet=sheet)

    lines = [" ".join(filter(None, row.cells)) for row in titles]
    title = " ".join(lines)
    if len(title) > TITLE_CHARS:  # more than a heading carries
        yield document("\n".join(lines), title, titles[0].line)
        title = lines[0][:TITLE_CHARS]
    if sheet is not None and not first_rows:
        text = "\n".join(filter(None, header[0].cells))
        yield document(text, text, header[0].line)

    names = [" ".join(name.lower().split()) for name in _names(header)]
    width = max(row.width for row in header)
    for row in chain(first_rows, rows):
        if row.problem:
            yield Problem(row.problem)
        elif len(row.cells) > width and sheet is None:
            yield Problem(
                f"line {row.line}: the row has {len(row.cells)} cells, but the header on line "
                f"{header[-1].line} has {width}; quote cells that hold the separator"
            )
        elif all(row.cells != it.cells for it in header):  # joined files repeat it
            filled = [
                (names[at] if at < len(names) and names[at] else f"column {at + 1}", cell)
                for at, cell in enumerate(row.cells)
                if cell
            ]
            text = "\n".join(f"{name}: {cell}" for name, cell in filled)
            named = dict(filled)
            own_title = named.get("title") if len(text) > LONG_ROW_CHARS else None
            heading = TITLE_SEPARATOR.join(filter(None, (title, own_title)))
            yield document(text, named.get("id", text), row.line, heading)


def _split_header(sample: list[Row]) -> tuple[list[Row], list[Row], list[Row]]:
    """The titles, the one or two rows of the header (blank if there is none), and the rest."""
    at = _count_titles(sample)
    row, above = sample[at], sample[at - 1]
    if at and (above.line + 1, above.width) == (row.line, row.width):
        if _spans(above, row):
            return sample[: at - 1], [above, row], sample[at + 1 :]
        if row.has_value and any(above.cells[1:]):  # a header that leaves most names blank
            return sample[: at - 1], [above], sample[at:]
    if len(rest := sample[at + 1 :]) > 1 and _continues(row, rest[0], rest[1:]):
        return sample[:at], [row, rest[0]], rest[1:]
    if row.has_value and not _is_scale(row):
        return sample[:at], [row._replace(cells=[], problem=None)], sample[at:]
    return sample[:at], [row], rest


def _is_scale(row: Row) -> bool:
    """Numbers do name columns if they count up, as sizes or weeks do."""
    values = [float(cell) for cell in row.cells if re.fullmatch(r"\d+(?:\.\d+)?", cell)]
    is_run = len(values) >= max(3, len(row.cells) - 1)
    return is_run and all(first < second for first, second in pairwise(values))


def _count_titles(sample: list[Row]) -> int:
    _, width = max((rows, width) for width, rows in Counter(r.width for r in sample).items())
    columns = max(len(row.cells) for row in sample if row.width == width)
    is_spaced = all(row.is_spaced for row in sample if row.width == width)

    def is_title(row: Row) -> bool:
        if not row.cells[0]:  # pandas leaves the names of its index blank
            return row.filled == 1 and columns > 2
        return 2 * row.filled <= columns or (row.is_spaced and row.width < width and not is_spaced)

    return len([*takewhile(is_title, sample[:-2])])


def _spans(upper: Row, lower: Row) -> bool:
    """Whether the names in `upper` stand over groups of the names in `lower`."""
    if upper.has_value or lower.has_value or not any(upper.cells[1:]):
        return False
    pairs = [*zip_longest(upper.cells, lower.cells, fillvalue="")]
    groups = sum(
        bool(label and name and next_name and next_label in ("", label))
        for (label, name), (next_label, next_name) in pairwise(pairs)
    )
    names = [*filter(None, lower.cells)]
    is_interlocked = any(label and name in ("", label) for label, name in pairs)
    return groups > 1 or (groups == 1 and (is_interlocked or len({*names}) < len(names)))


def _continues(header: Row, second: Row, rest: list[Row]) -> bool:
    """Whether `second` is more of the header: it has names, or units, over the numbers."""
    columns = zip_longest(second.cells, *(row.cells for row in rest), fillvalue="")
    over_numbers = [
        name
        for name, *cells in columns
        if any(cells) and all(map(_VALUE.fullmatch, filter(None, cells)))
    ]
    if header.has_value or second.has_value or not any(over_numbers):
        return False
    are_names = all(_NAME.match(name) for name in over_numbers)
    # A row of data may have a word for a number, but hardly a different one in each column.
    is_telling = len({*over_numbers}) > 1 or not second.cells[0]
    # Nor would the header leave a gap between its names, as it does after a group's.
    gaps = zip(header.cells[1:], second.cells[1:], strict=False)
    is_telling |= bool(header.cells[0]) and any(name and not label for label, name in gaps)
    return _spans(header, second) or (are_names and is_telling)


def _names(header: list[Row]) -> Iterator[str]:
    if len(header) == 1:
        yield from header[0].cells
        return
    group = ""
    for label, name in zip_longest(header[0].cells, header[1].cells, fillvalue=""):
        if name in ("", label):  # it stands over this column alone
            group = ""
            yield label
        else:
            group = label or group
            yield f"{group} {name}"


def read_csv(stream: BinaryIO, options: Options) -> Contents:
    csv.field_size_limit(2 * MAX_ROW_CHARS)  # so that our own limit is met first
    text = as_text(stream.read(), options.encoding)
    if declared := _DECLARED_SEPARATOR.fullmatch(text.readline(10)):
        rows = _rows(text, declared[1], first_line=2)
    else:
        rows = _rows(text, _separator(text))
    yield from documents(rows)


def _rows(lines: Iterable[str], separator: str, first_line: int = 1) -> Iterator[Row]:
    """Those that are not empty."""
    line, length, follows_blank = first_line, 0, False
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
            yield Row(line, cells, width, problem, is_spaced, follows_blank)
        line, length, follows_blank = line + len(taken), 0, not cells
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
