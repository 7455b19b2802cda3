"""XLSX, XLS and ODS: each row of each sheet that is shown is a document, as in a table."""

import io
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from typing import Any, NamedTuple
from zipfile import ZipFile

from statecache.corpus.contents import (
    MAX_FILE_BYTES,
    MAX_TEXT_BYTES,
    Contents,
    Options,
    Problem,
    Unreadable,
    parsing_as,
    require_within,
)
from statecache.corpus.formats.number_format import shown
from statecache.corpus.formats.table import SAMPLE_ROWS, Row, documents
from statecache.corpus.formats.typeset import repeated
from statecache.corpus.readers import read_nested
from statecache.corpus.unpack import (
    LOCKED,
    OLE_SIGNATURE,
    Element,
    markup_parts,
    open_zip,
    require_open_document,
)

MAX_CELLS = 50_000_000  # of a sheet, with the empty ones before the last in each row
MAX_ROWS, MAX_COLUMNS = 1_048_576, 16_384  # Excel's own

_BLOCK_BYTES = 1 << 20
_MERGE = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_UNCALCULATED = re.compile(rb'<c r="(\w+)"(?: s="\d+")?><f>[^<]*+</f>(?:<v ?/>|<v></v>)?</c>')
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


class _Sheet(NamedTuple):
    name: str
    rows: Iterable[tuple[int, list[str]]]  # with their numbers, from 1
    # By the row where a merged cell begins: its column, from 0, and its last row.
    merges: dict[int, list[tuple[int, int]]]


def read_spreadsheet(stream: io.BufferedReader, options: Options) -> Contents:
    """By its first bytes, for many programs export HTML or a table as .xls."""
    head = stream.peek(1000)[:1000]
    with parsing_as("a spreadsheet"):
        if head.startswith(OLE_SIGNATURE):
            sheets: Iterator[_Sheet | Problem] = _xls(stream.read(), options)
        elif head.startswith(b"PK"):
            archive = open_zip(stream)
            markup_parts(archive, MAX_FILE_BYTES)  # sheets are streamed
            sheets = _ods(archive) if "mimetype" in archive.NameToInfo else _xlsx(stream, archive)
        else:
            suffix = "xml" if b"<Workbook" in head else "html" if _is_markup(head) else "csv"
            yield from read_nested(f"sheet.{suffix}", stream.read(), options)
            return
        for sheet in sheets:
            if isinstance(sheet, Problem):
                yield sheet
            else:
                yield from documents(_rows(sheet), sheet.name)


def _is_markup(head: bytes) -> bool:
    return head.strip(b"\xef\xbb\xbf\xff\xfe \t\r\n").startswith(b"<")


def _rows(sheet: _Sheet) -> Iterator[Row]:
    """All equally wide, and without the margin of empty columns on the left."""
    rows = _filled_rows(sheet)
    sample = [*islice(rows, SAMPLE_ROWS)]
    starts = (next(at for at, cell in enumerate(cells) if cell) for _, cells in sample)
    margin = min(starts, default=0)
    for number, cells in chain(sample, rows):
        outside = [*filter(None, cells[:margin])]  # only rows after the sample can have such
        yield Row(number, cells[margin:] + outside, MAX_COLUMNS)


def _filled_rows(sheet: _Sheet) -> Iterator[tuple[int, list[str]]]:
    carried: dict[int, tuple[int, str]] = {}  # by column: a merged cell's last row, and its text
    count = length = 0
    for number, cells in sheet.rows:
        if (count := count + len(cells) + len(carried)) > MAX_CELLS:
            raise Unreadable(f"a sheet is over the limit of {MAX_CELLS:,} cells; split it")
        cells = [cell.strip() for cell in cells]
        if not any(cells):
            continue
        carried = {column: it for column, it in carried.items() if it[0] >= number}
        for column, (_, text) in carried.items():
            cells += [""] * (column + 1 - len(cells))
            cells[column] = cells[column] or text
        for column, last in sheet.merges.get(number, ()):
            carried[column] = last, repeated("".join(cells[column : column + 1]))
        while not cells[-1]:
            cells.pop()
        require_within(length := length + sum(map(len, cells)), MAX_TEXT_BYTES, "a sheet's text is")
        yield number, cells


def _xlsx(stream: io.BufferedReader, archive: ZipFile) -> Iterator[_Sheet | Problem]:
    import openpyxl
    from openpyxl.utils import range_boundaries

    warnings.filterwarnings("ignore", module="openpyxl")  # of what it would lose on saving
    book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
    if not book.sheetnames:
        raise Unreadable("its sheets cannot be read; if it is Strict Open XML, save it as XLSX")
    with closing(book):
        for sheet in (it for it in book.worksheets if it.sheet_state == "visible"):
            merges, uncalculated = defaultdict(list), None
            for block in _blocks(archive, sheet._worksheet_path):  # streaming, openpyxl skips these
                uncalculated = uncalculated or _UNCALCULATED.search(block)
                for cells in _MERGE.findall(block):
                    column, first, _, last = range_boundaries(cells.decode())
                    merges[first].append((column - 1, last))
            sheet.reset_dimensions()  # many programs misstate them
            rows = ([_xlsx_cell(cell) for cell in row] for row in islice(sheet.rows, MAX_ROWS))
            yield _Sheet(sheet.title, enumerate(rows, 1), merges)
            if uncalculated:
                yield Problem(
                    f"sheet {sheet.title}: formulas such as {uncalculated[1].decode()} have no "
                    "saved result; open it in a spreadsheet program and save it"
                )


def _xlsx_cell(cell: Any) -> str:
    return "" if cell.value is None else shown(cell.value, cell.number_format)


def _blocks(archive: ZipFile, name: str) -> Iterator[bytes]:
    """They overlap, so that no tag is only ever seen in halves."""
    with archive.open(name) as part:
        block = b""
        while more := part.read(_BLOCK_BYTES):
            yield (block := block[-1000:] + more)


def _xls(data: bytes, options: Options) -> Iterator[_Sheet]:
    import xlrd

    if "EncryptedPackage".encode("utf-16-le") in data:  # that is how XLSX is locked
        raise Unreadable(LOCKED)
    try:
        book = xlrd.open_workbook(
            file_contents=data,
            logfile=io.StringIO(),
            formatting_info=True,
            on_demand=True,
            ragged_rows=True,
            encoding_override=options.encoding,
        )
    except xlrd.XLRDError as error:
        if "encrypted" in str(error):
            raise Unreadable(LOCKED) from error
        raise

    def text(cell: Any) -> str:
        value = cell.value
        if cell.ctype == xlrd.XL_CELL_DATE and 0 <= value < 2_958_466:  # before the year 10000
            value = xlrd.xldate_as_datetime(value, book.datemode)
        elif cell.ctype == xlrd.XL_CELL_BOOLEAN:
            value = bool(value)
        elif cell.ctype == xlrd.XL_CELL_ERROR:
            value = xlrd.error_text_from_code[value]
        code = book.format_map.get(book.xf_list[cell.xf_index].format_key)
        return shown(value, (code and code.format_str) or "General")

    for sheet in map(book.sheet_by_index, range(book.nsheets)):
        merges = defaultdict(list)
        for above, last, column, _ in sheet.merged_cells:
            merges[above + 1].append((column, last))
        if not sheet.visibility:
            rows = ([*map(text, row)] for row in sheet.get_rows())
            yield _Sheet(sheet.name, enumerate(rows, 1), merges)
        book.unload_sheet(sheet.name)


def _ods(archive: ZipFile) -> Iterator[_Sheet]:
    """The file holds each cell as it is shown."""
    from lxml import etree

    require_open_document(archive)
    tags = (f"{_TABLE}table", f"{_TABLE}table-row", "{*}table-properties")
    part = archive.open("content.xml")
    events = etree.iterparse(part, ("start", "end"), tag=tags, resolve_entities=False)
    hidden_styles = set()
    for event, element in events:
        if element.get(f"{_TABLE}display") == "false":
            hidden_styles |= {v for k, v in element.getparent().items() if k.endswith("}name")}
        elif (event, element.tag) == ("start", tags[0]):
            merges: dict[int, list[tuple[int, int]]] = defaultdict(list)
            if element.get(f"{_TABLE}style-name") not in hidden_styles:
                yield _Sheet(element.get(f"{_TABLE}name", ""), _ods_rows(events, merges), merges)


def _ods_rows(
    events: Iterator[tuple[str, Element]], merges: dict[int, list[tuple[int, int]]]
) -> Iterator[tuple[int, list[str]]]:
    number = 1
    for row in (element for event, element in events if event == "end"):
        if row.tag != f"{_TABLE}table-row":
            return
        cells: list[str] = []
        column = 0
        for cell in row.iterchildren(f"{_TABLE}table-cell", f"{_TABLE}covered-table-cell"):
            times = min(_count(cell, "columns-repeated"), MAX_COLUMNS - column)
            if text := "\n".join(map(_ods_text, cell.iterchildren("{*}p"))) or _ods_value(cell):
                cells += [""] * (column - len(cells)) + [text] * times
                merges[number].append((column, number + _count(cell, "rows-spanned") - 1))
            column += times
        times = _count(row, "rows-repeated")
        if cells:  # the empty rest of a sheet is one row, repeated a million times
            yield from ((at, cells) for at in range(number, min(number + times, MAX_ROWS + 1)))
        merges.pop(number, None)
        number += times
        row.clear()


def _count(element: Element, name: str) -> int:
    return int(element.get(f"{_TABLE}number-{name}", 1))


def _ods_text(element: Element) -> str:
    space = {"s": " ", "tab": " ", "line-break": "\n"}.get(str(element.tag).rpartition("}")[2])
    inner = (_ods_text(child) + (child.tail or "") for child in element)
    return space or (element.text or "") + "".join(inner)


def _ods_value(cell: Element) -> str:
    """Some programs write no more than this."""
    return next((value for name, value in cell.items() if name.endswith("value")), "")
