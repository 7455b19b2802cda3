"""XLSX, XLS and ODS: each row of each sheet that is shown is a document, as in a table."""

import io
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import chain, islice, pairwise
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
from statecache.corpus.formats.typeset import flattened, repeated, styled
from statecache.corpus.readers import read_nested
from statecache.corpus.unpack import (
    LOCKED,
    OLE_SIGNATURE,
    Element,
    attribute,
    markup_parts,
    odf_shift,
    open_zip,
    require_open_document,
)

MAX_CELLS = 50_000_000  # of a sheet, with the empty ones before the last in each row
MAX_ROWS, MAX_COLUMNS = 1_048_576, 16_384  # Excel's own

_BLOCK_BYTES = 1 << 20
_MERGE = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_UNCALCULATED = re.compile(rb'<c r="(\w+)"(?: s="\d+")?><f>[^<]*+</f>(?:<v ?/>|<v></v>)?</c>')
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


class _Font(NamedTuple):
    is_bold: bool = False
    is_struck: bool | None = None  # in ODS, None leaves it to the text around
    shift: int = 0  # 1 for a superscript, -1 for a subscript

    def marked(self, text: str) -> str:
        return styled(text, self.shift, is_struck=bool(self.is_struck))


_Cell = tuple[str, bool]  # its text, and whether that is bold
_Rows = Iterator[tuple[int, list[_Cell]]]  # with their numbers, from 1
_BLANK: _Cell = "", False


class _Sheet(NamedTuple):
    name: str
    rows: _Rows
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
    starts = (next(at for at, cell in enumerate(row.cells) if cell) for row in sample)
    margin = min(starts, default=0)
    for row in chain(sample, rows):
        outside = [*filter(None, row.cells[:margin])]  # only rows after the sample can have such
        yield row._replace(cells=row.cells[margin:] + outside)


def _filled_rows(sheet: _Sheet) -> Iterator[Row]:
    carried: dict[int, tuple[int, str]] = {}  # by column: a merged cell's last row, and its text
    count = length = previous = 0
    for number, given in sheet.rows:
        if (count := count + len(given) + len(carried)) > MAX_CELLS:
            raise Unreadable(f"a sheet is over the limit of {MAX_CELLS:,} cells; split it")
        cells = [flattened(text).strip() for text, _ in given]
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
        is_bold = all(is_bold for text, is_bold in given if text.strip())
        yield Row(number, cells, MAX_COLUMNS, follows_blank=number > previous + 1, is_bold=is_bold)
        previous = number


def _xlsx(stream: io.BufferedReader, archive: ZipFile) -> Iterator[_Sheet | Problem]:
    import openpyxl
    from openpyxl.utils import range_boundaries
    from openpyxl.worksheet import _read_only, _reader

    # When it streams, it applies `rich_text` to shared strings but not to inline ones.
    _read_only.WorkSheetParser = partial(_reader.WorkSheetParser, rich_text=True)
    warnings.filterwarnings("ignore", module="openpyxl")  # of what it would lose on saving
    book = openpyxl.load_workbook(
        stream, read_only=True, data_only=True, keep_links=False, rich_text=True
    )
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


def _xlsx_cell(cell: Any) -> _Cell:
    if (value := cell.value) is None:
        return _BLANK
    try:
        font = _xlsx_font(cell.font)
    except IndexError:  # some programs list no fonts
        font = _Font()
    if not isinstance(value, list):
        return font.marked(shown(value, cell.number_format)), font.is_bold
    runs = ((_xlsx_font(it.font) if hasattr(it, "font") else font, str(it)) for it in value)
    return "".join(own.marked(text) for own, text in runs), font.is_bold


def _xlsx_font(font: Any) -> _Font:
    return _Font(font.b, font.strike, {"superscript": 1, "subscript": -1}.get(font.vertAlign, 0))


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

    def font(index: int) -> _Font:
        found = book.font_list[index] if index < len(book.font_list) else xlrd.formatting.Font()
        return _Font(found.weight > 500, found.struck_out, {1: 1, 2: -1}.get(found.escapement, 0))

    def read(sheet: Any, row: int, column: int) -> _Cell:
        cell = sheet.cell(row, column)
        value = cell.value
        if cell.ctype == xlrd.XL_CELL_DATE and 0 <= value < 2_958_466:  # before the year 10000
            value = xlrd.xldate_as_datetime(value, book.datemode)
        elif cell.ctype == xlrd.XL_CELL_BOOLEAN:
            value = bool(value)
        elif cell.ctype == xlrd.XL_CELL_ERROR:
            value = xlrd.error_text_from_code[value]
        style = book.xf_list[cell.xf_index]
        code = book.format_map.get(style.format_key)
        text = shown(value, (code and code.format_str) or "General")
        runs = [(0, style.font_index), *sheet.rich_text_runlist_map.get((row, column), ())]
        spans = pairwise([*runs, (len(text), 0)])  # each run is its start and its font
        marked = (font(index).marked(text[start:end]) for (start, index), (end, _) in spans)
        return "".join(marked), font(style.font_index).is_bold

    for sheet in map(book.sheet_by_index, range(book.nsheets)):
        merges = defaultdict(list)
        for above, last, column, _ in sheet.merged_cells:
            merges[above + 1].append((column, last))
        if not sheet.visibility:
            rows = (
                [read(sheet, row, at) for at in range(sheet.row_len(row))]
                for row in range(sheet.nrows)
            )
            yield _Sheet(sheet.name, enumerate(rows, 1), merges)
        book.unload_sheet(sheet.name)


def _ods(archive: ZipFile) -> Iterator[_Sheet]:
    """The file holds each cell as it is shown."""
    from lxml import etree

    require_open_document(archive)
    tags = (f"{_TABLE}table", f"{_TABLE}table-row", "{*}table-properties", "{*}text-properties")
    part = archive.open("content.xml")
    events = etree.iterparse(part, ("start", "end"), tag=tags, resolve_entities=False)
    hidden_styles, fonts = set(), dict[str, _Font]()
    for event, element in events:
        if element.get(f"{_TABLE}display") == "false":
            hidden_styles.add(attribute(element.getparent(), "name"))
        elif element.tag.endswith("}text-properties"):
            fonts[attribute(element.getparent(), "name")] = _ods_font(element)
        elif (event, element.tag) == ("start", tags[0]):
            merges: dict[int, list[tuple[int, int]]] = defaultdict(list)
            if element.get(f"{_TABLE}style-name") not in hidden_styles:
                yield _Sheet(
                    element.get(f"{_TABLE}name", ""), _ods_rows(events, fonts, merges), merges
                )


def _ods_rows(
    events: Iterator[tuple[str, Element]],
    fonts: dict[str, _Font],
    merges: dict[int, list[tuple[int, int]]],
) -> _Rows:
    number = 1
    for row in (element for event, element in events if event == "end"):
        if row.tag != f"{_TABLE}table-row":
            return
        cells: list[_Cell] = []
        column = 0
        for cell in row.iterchildren(f"{_TABLE}table-cell", f"{_TABLE}covered-table-cell"):
            times = min(_count(cell, "columns-repeated"), MAX_COLUMNS - column)
            font = fonts.get(cell.get(f"{_TABLE}style-name"), _Font())
            lines = (_ods_text(line, font, fonts) for line in cell.iterchildren("{*}p"))
            if text := "\n".join(lines) or font.marked(_ods_value(cell)):
                cells += [_BLANK] * (column - len(cells)) + [(text, font.is_bold)] * times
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


def _ods_font(properties: Element) -> _Font:
    lines = {attribute(properties, f"text-line-through-{it}") for it in ("style", "type")} - {""}
    is_struck = "none" not in lines if lines else None
    return _Font(attribute(properties, "font-weight") == "bold", is_struck, odf_shift(properties))


def _ods_text(element: Element, font: _Font, fonts: dict[str, _Font]) -> str:
    space = {"s": " ", "tab": " ", "line-break": "\n"}.get(str(element.tag).rpartition("}")[2])
    if own := fonts.get(attribute(element, "style-name")):
        font = own._replace(is_struck=font.is_struck) if own.is_struck is None else own
    inner = (_ods_text(child, font, fonts) + font.marked(child.tail or "") for child in element)
    return space or font.marked(element.text or "") + "".join(inner)


def _ods_value(cell: Element) -> str:
    """Some programs write no more than this."""
    return next((value for name, value in cell.items() if name.endswith("value")), "")
