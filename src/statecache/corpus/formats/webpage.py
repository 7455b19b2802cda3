"""HTML: what a browser would show of a page, without its navigation."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import BinaryIO, NamedTuple

from selectolax.lexbor import LexborHTMLParser, LexborNode

from statecache.corpus.contents import Contents, Document, Options, Unreadable, parsing_as
from statecache.corpus.decoding import markup_text
from statecache.corpus.formats.typeset import (
    END,
    SUB,
    SUPER,
    fenced,
    flattened,
    list_marker,
    repeated,
    term,
)

_HIDDEN_TAGS = """annotation annotation-xml audio canvas del head iframe nav noscript rp rt s script
    select strike style svg template title video"""
_HIDDEN = set(_HIDDEN_TAGS.split())
_NAVIGATION_ROLES = {"navigation", "search", "menu", "menubar", "doc-toc"}
_NAVIGATION_CLASSES = {"navheader", "navfooter"}  # DocBook's, which have no role
_NOT_DISPLAYED = re.compile(
    r"display\s*:\s*none|visibility\s*:\s*hidden|decoration[\w-]*\s*:[^;]{0,40}line-through", re.I
)
_AS_BLOCK = re.compile(r"display\s*:\s*block", re.I)
_WIDE_SCREEN_RULES = re.compile(r"@media[^{};@]*min-width[^{};@]*+\{((?:[^{}]*+\{[^{}]*+\})*+)")
_SHIFTED = re.compile(r"vertical-align\s*:\s*(sup|sub)", re.I)
_CSS_COMMENT_OR_AT_RULE = re.compile(
    r"/\*.*?(?:\*/|$)|@[^{};@]*+\{(?:[^{}]*+\{[^{}]*+\})*+", re.DOTALL
)
_SELF_CLOSED = re.compile(r"<(?!br\b)([a-z][\w:-]*+)([^<>]*+)(?<=/)>")

MAX_COVERED_CELLS = 5_000_000
_BLOCK_TAGS = """address article aside blockquote caption center details div dl fieldset figcaption
    figure footer form h1 h2 h3 h4 h5 h6 header hr legend main ol p pre section summary table ul"""
_BLOCKS = set(_BLOCK_TAGS.split())
_NEWLINES = dict.fromkeys(_BLOCKS, 2) | dict.fromkeys(("li", "dt", "dd", "tr"), 1)
_MARKS = {f"h{level}": "#" * level + " " for level in range(1, 7)} | {"li": "- "}
_NOTES = {"note", "tip", "important", "caution", "warning"}
_LAYOUT = {"table", "pre", "h1", "h2", "h3"}  # a row that holds these is no row of data
_SCRIPTS = {"sup": SUPER, "sub": SUB}
_OPERATORS = {"mfrac": "/", "msup": "^", "msub": "_", "msubsup": "_^"}  # between MathML's operands

MAX_DEPTH = 20_000
MAX_MEAN_DEPTH = 1_000  # beyond the cost of reaching MAX_DEPTH once

_TAG = re.compile(r"<(/?)([a-zA-Z][^\s/<>]{0,50}+)(?:[^<>]*+(?<=(/))>)?")
_VOID = "area base br col embed hr img input link meta param source track wbr"
_UNNESTED = "a dd dt li option p td th tr"  # the next of its kind closes it
_CONTAINERS = "dl ol select table ul"
_BARRIERS = f"""{_CONTAINERS} article aside blockquote body center dd details div dt fieldset figure
    footer form h1 h2 h3 h4 h5 h6 head header li main math nav p pre script section style svg tbody
    td textarea th thead tr"""
_LOOK_BACK = 8


class _Styles(NamedTuple):
    """By selector."""

    hidden: set[str]
    shown: set[str]  # on a wide screen, whatever else hides it
    of_spans: dict[str, str]  # those that raise, lower or set one apart


def read_html(stream: BinaryIO, options: Options) -> Contents:
    markup = markup_text(stream.read(), options.encoding)
    with parsing_as("HTML"):
        page = parse(markup, xhtml="http://www.w3.org/1999/xhtml" in markup[:2000])
        heading = page.css_first("head > title")
        title = " ".join(heading.text().split()) if heading else ""
        text = visible_text(page)
    yield Document(text).with_metadata(title=title)


def parse(markup: str, *, xhtml: bool) -> LexborHTMLParser:
    if xhtml:  # to an HTML parser, <title/> or <script/> opens an element that swallows the page
        markup = _SELF_CLOSED.sub(r"<\1\2></\1>", markup)
    _require_shallow(markup)
    return LexborHTMLParser(markup)


def visible_text(page: LexborHTMLParser, linked_css: str = "") -> str:
    """A page whose style hides all its text has a script to show it."""
    sheets = (it.text() for it in page.css("style") if it.attributes.get("media") != "print")
    css = linked_css + "".join(sheets)
    rules = _css_rules(_CSS_COMMENT_OR_AT_RULE.sub("", css))
    hidden = {name for names, style in rules if _NOT_DISPLAYED.search(style) for name in names}
    of_spans = {
        name: style
        for names, style in rules
        if _SHIFTED.search(style) or _AS_BLOCK.search(style)
        for name in names
    }
    wide = _css_rules("".join(_WIDE_SCREEN_RULES.findall(css)))
    shown = {name for names, style in wide if _displays(style) for name in names}
    for names, style in _css_rules(css):  # a tab or a fold is shown by another rule
        if _displays(style):
            hidden -= {*re.findall(r"(?=((?:\b[a-z]\w{0,20})?[.#][\w-]{1,200}))", " ".join(names))}
    styles = _Styles(hidden, shown, of_spans)
    return _text(page, styles) or (_text(page, styles._replace(hidden=set())) if hidden else "")


def _displays(style: str) -> bool:
    return bool(re.search("display|visibility", style)) and not _NOT_DISPLAYED.search(style)


def _css_rules(css: str) -> list[tuple[list[str], str]]:
    """Each one's selectors, of which only .name, tag.name and #name are followed, and its style."""
    rules = (rule.rpartition("{") for rule in css.split("}"))
    return [([it.strip() for it in selectors.split(",")], style) for selectors, _, style in rules]


def _text(page: LexborHTMLParser, styles: _Styles) -> str:
    writer = _Writer()
    for node, entering in _events(page.body, styles) if page.body else ():
        if node.is_text_node:
            writer.write(node.text_content or "")
        elif entering:
            writer.enter(node, _tag(node, styles))
        else:
            writer.leave(node, _tag(node, styles))
    return flattened("".join(writer.pieces))


def _tag(element: LexborNode, styles: _Styles) -> str:
    """Word processors export a superscript as a styled <span>, which counts as a <sup>."""
    if element.tag != "span":
        return element.tag or ""
    own = element.attributes.get("style") or ""
    style = ";".join([own, *(styles.of_spans.get(name, "") for name in _names(element))])
    if shift := _SHIFTED.search(style):
        return shift[1].lower()
    return "dd" if _AS_BLOCK.search(style) else "span"  # a <dd> is a line of its own


def _names(element: LexborNode) -> list[str]:
    classes = (element.attributes.get("class") or "").split()
    return [f"#{element.id}", *(f"{tag}.{name}" for name in classes for tag in ("", element.tag))]


def _events(root: LexborNode, styles: _Styles) -> Iterator[tuple[LexborNode, bool]]:
    """Text, and each element on entering and leaving it. Unclosed tags nest too deep to recurse."""
    pending = [(root, True)]
    while pending:
        node, entering = pending.pop()
        if not entering or node.is_text_node:
            yield node, entering
        elif node is root or (node.is_element_node and _is_content(node, styles)):
            yield node, True
            pending.append((node, False))
            if node.tag not in _OPERATORS:  # written whole
                pending += [(child, True) for child in node.iter(include_text=True)][::-1]


def _is_content(element: LexborNode, styles: _Styles) -> bool:
    attributes = element.attributes
    return not (
        element.tag in _HIDDEN
        or attributes.get("role") in _NAVIGATION_ROLES
        or attributes.get("class") in _NAVIGATION_CLASSES
        or ("hreflang" in attributes and _is_whole_item(element))  # a menu of translations
        or attributes.get("hidden", "until-found") != "until-found"
        or _NOT_DISPLAYED.search(attributes.get("style") or "")
        or (styles.hidden and _is_hidden_by(styles, _names(element)))
    )


def _is_hidden_by(styles: _Styles, names: list[str]) -> bool:
    return not styles.hidden.isdisjoint(names) and styles.shown.isdisjoint(names)


def _is_whole_item(link: LexborNode) -> bool:
    return link.parent is not None and link.parent.tag == "li" and not (link.prev or link.next)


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
        is_banner = len(cells) == 1 and not any(text for text, _ in self._reaching.values())
        for text, columns, rows in cells:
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


class _Numbering(NamedTuple):
    next: int
    step: int
    style: str  # as in `<ol type>`


class _Writer:
    """Writes elements as text, with headings, lists, code and tables marked as in Markdown.

    Breaks and marks wait for the next text, so that empty elements leave nothing behind.
    """

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._newlines, self._space, self._mark, self._script = 0, False, "", ""
        self._preformatted = 0  # how many <pre> are open
        self._numbers: list[_Numbering | None] = []  # for each open list
        self._table = _Table()
        self._row: int | None = None  # the row of data that is open; it stays on one line
        self._cells: list[tuple[str, int, int]] = []
        self._row_newlines = self._cell_start = self._code_start = 0

    def enter(self, element: LexborNode, tag: str) -> None:
        self._preformatted += tag == "pre"
        if tag in _SCRIPTS:
            self._script = _SCRIPTS[tag]
        elif tag in _OPERATORS:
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

    def leave(self, element: LexborNode, tag: str) -> None:
        self._preformatted -= tag == "pre"
        if tag in _SCRIPTS:
            if self.pieces and not self._script:
                self.pieces[-1] += END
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
        if element.tag == "ul":
            self._numbers.append(None)
        elif element.tag == "ol":
            step = -1 if "reversed" in element.attributes else 1
            first = sum(child.tag == "li" for child in element.iter()) if step < 0 else 1
            self._numbers.append(
                _Numbering(_integer(element, "start", first), step, _list_style(element))
            )
        elif element.tag == "li" and self._numbers and (numbering := self._numbers[-1]):
            number = _integer(element, "value", numbering.next)
            self._mark = list_marker(number, numbering.style) + " "
            self._numbers[-1] = numbering._replace(next=number + numbering.step)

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


def _list_style(ordered_list: LexborNode) -> str:
    attributes = ordered_list.attributes
    if css := re.search(r"(lower|upper)-(alpha|latin|roman)", attributes.get("style") or ""):
        mark = "i" if css[2] == "roman" else "a"
        return mark.upper() if css[1] == "upper" else mark
    return attributes.get("type") or "1"


def _integer(element: LexborNode, name: str, default: int) -> int:
    digits = re.match(r"\s*(-?\d{1,9})", element.attributes.get(name) or "")
    return int(digits[1]) if digits else default


def _span(cell: LexborNode, name: str) -> int:
    """A rowspan of 0 reaches to the end."""
    limit = 1000 if name == "colspan" else 65534
    return max(1, min(limit, _integer(cell, name, 1) or limit * (name == "rowspan")))


def _formula(element: LexborNode) -> str:
    if not (children := [child for child in element.iter() if child.is_element_node]):
        return element.text().strip()
    if not (operators := _OPERATORS.get(element.tag or "")):
        return "".join(map(_formula, children))
    terms = (term(_formula(child)) for child in children)
    return "".join(sign + it for sign, it in zip(["", *operators], terms, strict=False))


def _is_caption(element: LexborNode) -> bool:
    """DocBook heads a note as it does a section, but the text after the note is not under it."""
    is_heading = _MARKS.get(element.tag or "", "").startswith("#")
    return is_heading and bool(element.parent and element.parent.attributes.get("class") in _NOTES)


def _is_data(row: LexborNode) -> bool:
    return not any(node.tag in _LAYOUT for node in row.traverse())


def _require_shallow(markup: str) -> None:
    """Refuse what would take quadratic time: each tag costs the parser as much as it is deep.

    It follows the parser's stack of open elements, roughly.
    """
    if markup.count("<") <= MAX_DEPTH:
        return
    void, unnested, containers, blocks = (
        set(names.split()) for names in (_VOID, _UNNESTED, _CONTAINERS, _BARRIERS)
    )
    stack: list[str] = []
    counts = Counter[str]()
    allowance = MAX_DEPTH**2

    def is_near(name: str, barriers: set[str]) -> bool:
        found = (it for it in stack[: -_LOOK_BACK - 1 : -1] if it == name or it in barriers)
        return next(found, None) == name

    for tag in _TAG.finditer(markup):
        is_end, name = tag[1], tag[2].lower()
        if is_end:
            closes = counts[name] and (name in blocks or is_near(name, blocks))
        else:
            closes = counts[name] and name in unnested and is_near(name, containers)
        while closes:
            counts[closed := stack.pop()] -= 1
            closes = closed != name
        if not (is_end or name in void or (tag[3] and (counts["svg"] or counts["math"]))):
            stack.append(name)
            counts[name] += 1
        allowance += MAX_MEAN_DEPTH - len(stack)
        if len(stack) > MAX_DEPTH or allowance < 0:
            raise Unreadable(
                f"its elements nest over the limit of {MAX_DEPTH:,} deep, or {MAX_MEAN_DEPTH:,} "
                "on average; close them"
            )
