"""HTML, with headings, lists, code and tables marked as in Markdown, which the chunker knows."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import BinaryIO

from selectolax.lexbor import LexborHTMLParser, LexborNode

from statecache.corpus.contents import Contents, Document, Options, Unreadable, naming_damage
from statecache.corpus.decoding import as_text

MAX_DEPTH = 20_000  # each tag costs the parser time in proportion to its depth

_UNSEEN_TAGS = "audio canvas head iframe nav noscript script select style svg template title video"
_BLOCK_TAGS = """address article aside blockquote caption center details div dl fieldset figcaption
    figure footer form h1 h2 h3 h4 h5 h6 header hr legend main ol p pre section summary table ul"""
_UNSEEN = set(_UNSEEN_TAGS.split())
_NAVIGATION_ROLES = {"navigation", "search", "menu", "menubar", "doc-toc"}
_NOT_DISPLAYED = re.compile(r"display\s*:\s*none", re.IGNORECASE)
_BLOCKS = set(_BLOCK_TAGS.split())
_NEWLINES = dict.fromkeys(_BLOCKS, 2) | dict.fromkeys(("li", "dt", "dd", "tr"), 1)
_MARKS = {f"h{level}": "#" * level + " " for level in range(1, 7)} | {"li": "- "}
_NOTES = {"note", "tip", "important", "caution", "warning"}
_LAYOUT = {"table", "pre", "h1", "h2", "h3"}  # a row that holds these is no row of data
_NESTING = re.compile(r"<(/?)(?:article|blockquote|center|div|dl|ol|section|ul)\b", re.IGNORECASE)
_SELF_CLOSED = re.compile(r"<(?!br\b)([a-z][\w:-]*+)([^<>]*+)(?<=/)>")


def read(stream: BinaryIO, options: Options) -> Contents:
    markup = as_text(stream.read(), options.encoding).read()
    with naming_damage("HTML"):
        page = parse(markup, xhtml="http://www.w3.org/1999/xhtml" in markup[:2000])
        heading = page.css_first("head > title")
        title = " ".join(heading.text().split()) if heading else ""
        text = visible_text(page)
    yield Document(text, metadata=json.dumps({"title": title}) if title else None)


def parse(markup: str, *, xhtml: bool) -> LexborHTMLParser:
    if xhtml:  # to an HTML parser, <title/> or <script/> opens an element that swallows the page
        markup = _SELF_CLOSED.sub(r"<\1\2></\1>", markup)
    depths = accumulate(-1 if tag[1] else 1 for tag in _NESTING.finditer(markup))
    if any(depth > MAX_DEPTH for depth in depths):
        raise Unreadable(f"its elements nest over the limit of {MAX_DEPTH:,} deep; close them")
    return LexborHTMLParser(markup)


def visible_text(page: LexborHTMLParser) -> str:
    writer = _Writer()
    for node, entering in _events(page.body) if page.body else ():
        if node.is_text_node:
            writer.write(node.text_content or "")
        elif entering:
            writer.enter(node)
        else:
            writer.leave(node)
    return "".join(writer.pieces)


def _events(root: LexborNode) -> Iterator[tuple[LexborNode, bool]]:
    """Text, and each element on entering and leaving it. Unclosed tags nest too deep to recurse."""
    pending = [(root, True)]
    while pending:
        node, entering = pending.pop()
        if not entering or node.is_text_node:
            yield node, entering
        elif node is root or (node.is_element_node and _is_content(node)):
            yield node, True
            pending.append((node, False))
            pending += [(child, True) for child in node.iter(include_text=True)][::-1]


def _is_content(element: LexborNode) -> bool:
    attributes = element.attributes
    return not (
        element.tag in _UNSEEN
        or attributes.get("role") in _NAVIGATION_ROLES
        or ("hreflang" in attributes and _is_whole_item(element))  # a menu of translations
        or attributes.get("hidden", "until-found") != "until-found"
        or _NOT_DISPLAYED.search(attributes.get("style") or "")
    )


def _is_whole_item(link: LexborNode) -> bool:
    return link.parent is not None and link.parent.tag == "li" and not (link.prev or link.next)


class _Writer:
    """Breaks and marks wait for the next text, so that empty elements leave nothing behind."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._newlines, self._space, self._mark = 0, False, ""
        self._preformatted = 0  # how many <pre> are open
        self._row: int | None = None  # the row of data that is open; it stays on one line
        self._row_start = self._code_start = 0

    def enter(self, element: LexborNode) -> None:
        tag = element.tag or ""
        self._preformatted += tag == "pre"
        if self._row is not None:
            self._space |= tag in _NEWLINES or tag in ("br", "td", "th")
            self._mark += "| " * (tag in ("td", "th"))
        elif tag == "br":
            self._newlines = min(2, self._newlines + 1)
        elif tag in _NEWLINES or tag in ("td", "th"):
            self._break(tag)
            self._mark = _MARKS.get(tag, self._mark) if not _is_caption(element) else ""
            if tag == "pre" and self._preformatted == 1:
                self._code_start, self._mark = len(self.pieces), ""
            if tag == "tr" and _is_data(element):
                self._row, self._row_start, self._mark = element.mem_id, len(self.pieces), ""

    def leave(self, element: LexborNode) -> None:
        tag = element.tag or ""
        self._preformatted -= tag == "pre"
        if self._row == element.mem_id:
            if len(self.pieces) > self._row_start:
                self.pieces.append(f" {self._mark}|")
            self._row, self._mark = None, ""
        if self._row is not None:
            self._space |= tag in _NEWLINES
        elif tag in _NEWLINES:
            self._break(tag)
            self._mark = "" if tag in _MARKS else self._mark
            if tag == "pre" and not self._preformatted:
                self._fence()

    def write(self, text: str) -> None:
        words = text if self._preformatted else " ".join(text.split())
        if words:
            space = self._space or (text[0].isspace() and not self._preformatted)
            gap = "\n" * self._newlines or " " * space
            self.pieces.append((gap if self.pieces else "") + self._mark + words)
            self._newlines, self._space, self._mark = 0, False, ""
        self._space |= text[-1:].isspace() and not self._preformatted

    def _fence(self) -> None:
        code = "".join(self.pieces[self._code_start :]).lstrip("\n").rstrip()
        del self.pieces[self._code_start :]
        if code:
            fence = "`" * max(3, 1 + max(map(len, re.findall("`+", code)), default=0))
            self.pieces.append("\n\n" * bool(self.pieces) + f"{fence}\n{code}\n{fence}")

    def _break(self, tag: str) -> None:
        self._newlines = max(self._newlines, _NEWLINES.get(tag, 2))


def _is_caption(element: LexborNode) -> bool:
    """DocBook heads a note as it does a section, but the text after the note is not under it."""
    is_heading = _MARKS.get(element.tag or "", "").startswith("#")
    return is_heading and bool(element.parent and element.parent.attributes.get("class") in _NOTES)


def _is_data(row: LexborNode) -> bool:
    return not any(node.tag in _LAYOUT for node in row.traverse())
