"""HTML elements as text, with headings, lists, code and tables marked as in Markdown."""

import re
from itertools import count

from selectolax.lexbor import LexborNode

from statecache.corpus.contents import Unreadable
from statecache.corpus.typeset import (
    LEVEL,
    LOWERED,
    RAISED,
    fenced,
    list_marker,
    repeated,
    term,
)

MAX_COVERED_CELLS = 5_000_000
_BLOCK_TAGS = """address article aside blockquote caption center details div dl fieldset figcaption
    figure footer form h1 h2 h3 h4 h5 h6 header hr legend main ol p pre section summary table ul"""
_BLOCKS = set(_BLOCK_TAGS.split())
_NEWLINES = dict.fromkeys(_BLOCKS, 2) | dict.fromkeys(("li", "dt", "dd", "tr"), 1)
_MARKS = {f"h{level}": "#" * level + " " for level in range(1, 7)} | {"li": "- "}
_NOTES = {"note", "tip", "important", "caution", "warning"}
_LAYOUT = {"table", "pre", "h1", "h2", "h3"}  # a row that holds these is no row of data
_SCRIPTS = {"sup": RAISED, "sub": LOWERED}
OPERATORS = {"mfrac": "/", "msup": "^", "msub": "_", "msubsup": "_^"}  # between MathML's operands


class _Table:
    """The cells that reach down into later rows."""

    def __init__(self) -> None:
        self._reaching: dict[int, tuple[str, int]] = {}  # by column: its text, and rows to go
        self.covered = 0

    def row(self, cells: list[tuple[str, int, int]]) -> list[str]:
        """From each cell's text, columns and rows."""
        placed = {column: text for column, (text, _) in self._reaching.items()}
        reaching = {at: (text, rows - 1) for at, (text, rows) in self._reaching.items() if rows > 1}
        free = (column for column in count() if column not in placed)
        for text, columns, rows in cells:
            is_banner = len(cells) == 1 and not self._reaching
            for at in range(1 if is_banner else columns):
                placed[column := next(free)] = repeated(text) if at else text
                if rows > 1:
                    reaching[column] = repeated(text), rows - 1
        self._reaching = reaching
        row = [placed.get(column, "") for column in range(max(placed, default=-1) + 1)]
        self.covered += len(row) - len(cells)
        if self.covered > MAX_COVERED_CELLS:
            raise Unreadable(f"merged cells cover over {MAX_COVERED_CELLS:,} others; split them")
        return row

    def end_group(self) -> None:
        self._reaching = {}


class Writer:
    """Breaks and marks wait for the next text, so that empty elements leave nothing behind."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._newlines, self._space, self._mark, self._script = 0, False, "", ""
        self._preformatted = 0  # how many <pre> are open
        self._numbers: list[int | None] = []  # for each open list, its next number if it has any
        self._table = _Table()
        self._row: int | None = None  # the row of data that is open; it stays on one line
        self._cells: list[tuple[str, int, int]] = []
        self._row_newlines = self._cell_start = self._code_start = 0

    def enter(self, element: LexborNode) -> None:
        tag = element.tag or ""
        self._preformatted += tag == "pre"
        if tag in _SCRIPTS:
            self._script = _SCRIPTS[tag]
        elif tag in OPERATORS:
            self._space |= tag == "mfrac"
            self.write(_formula(element))
        elif self._row is not None:
            self._space |= tag in _NEWLINES or tag == "br"
            if tag in ("td", "th"):
                self._cell_start = len(self.pieces)
        elif tag == "br":
            self._newlines = min(2, self._newlines + 1)
        elif tag in _NEWLINES or tag in ("td", "th"):
            self._break(tag)
            self._mark = _MARKS.get(tag, self._mark) if not _is_caption(element) else ""
            self._number(element)
            if tag == "pre" and self._preformatted == 1:
                self._code_start, self._mark = len(self.pieces), ""
            if tag == "tr" and _is_data(element):
                self._row, self._cells, self._mark = element.mem_id, [], ""
                self._row_newlines, self._newlines = self._newlines, 0

    def leave(self, element: LexborNode) -> None:
        tag = element.tag or ""
        self._preformatted -= tag == "pre"
        if tag in _SCRIPTS:
            if self.pieces and not self._script:
                self.pieces[-1] += LEVEL
            self._script = ""
        elif tag in ("thead", "tbody", "tfoot"):
            self._table.end_group()
        if self._row == element.mem_id:
            self._end_row()
        if self._row is not None:
            self._space |= tag in _NEWLINES
            if tag in ("td", "th"):
                text = "".join(self.pieces[self._cell_start :]).strip()
                del self.pieces[self._cell_start :]
                self._cells.append((text, _span(element, "colspan"), _span(element, "rowspan")))
        elif tag in _NEWLINES:
            self._break(tag)
            self._mark = "" if tag in _MARKS else self._mark
            if tag in ("ol", "ul"):
                self._numbers.pop()
            if tag == "pre" and not self._preformatted:
                self._fence()

    def _number(self, element: LexborNode) -> None:
        if element.tag in ("ol", "ul"):
            self._numbers.append(_integer(element, "start", 1) if element.tag == "ol" else None)
        elif element.tag == "li" and self._numbers and (number := self._numbers[-1]) is not None:
            number = _integer(element, "value", number)
            style = element.parent.attributes.get("type") if element.parent else None
            self._mark, self._numbers[-1] = list_marker(number, style or "1") + " ", number + 1

    def _end_row(self) -> None:
        self._row, self._newlines, self._space = None, self._row_newlines, False
        if any(cells := self._table.row(self._cells)):
            self.write("".join(f"| {cell} " for cell in cells) + "|")

    def write(self, text: str) -> None:
        words = text if self._preformatted else " ".join(text.split())
        if words:
            space = self._space or (text[0].isspace() and not self._preformatted)
            gap = "\n" * self._newlines or " " * space
            self.pieces.append((gap if self.pieces else "") + self._mark + self._script + words)
            self._newlines, self._space, self._mark, self._script = 0, False, "", ""
        self._space |= text[-1:].isspace() and not self._preformatted

    def _fence(self) -> None:
        code = "".join(self.pieces[self._code_start :]).lstrip("\n").rstrip()
        del self.pieces[self._code_start :]
        if code:
            self.pieces.append("\n\n" * bool(self.pieces) + fenced(code))

    def _break(self, tag: str) -> None:
        self._newlines = max(self._newlines, _NEWLINES.get(tag, 2))


def _integer(element: LexborNode, name: str, default: int) -> int:
    digits = re.match(r"\s*(-?\d{1,9})", element.attributes.get(name) or "")
    return int(digits[1]) if digits else default


def _span(cell: LexborNode, name: str) -> int:
    """A rowspan of 0 reaches to the end."""
    most = 1000 if name == "colspan" else 65534
    return max(1, min(most, _integer(cell, name, 1) or most * (name == "rowspan")))


def _formula(element: LexborNode) -> str:
    if not (children := [child for child in element.iter() if child.is_element_node]):
        return element.text().strip()
    if not (operators := OPERATORS.get(element.tag or "")):
        return "".join(map(_formula, children))
    terms = (term(_formula(child)) for child in children)
    return "".join(sign + it for sign, it in zip(["", *operators], terms, strict=False))


def _is_caption(element: LexborNode) -> bool:
    """DocBook heads a note as it does a section, but the text after the note is not under it."""
    is_heading = _MARKS.get(element.tag or "", "").startswith("#")
    return is_heading and bool(element.parent and element.parent.attributes.get("class") in _NOTES)


def _is_data(row: LexborNode) -> bool:
    return not any(node.tag in _LAYOUT for node in row.traverse())
