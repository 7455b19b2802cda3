"""What layout analysis gets wrong in a PDF: powers, merged cells, hyphens and running lines."""

import ctypes
import math
import re
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pypdfium2
from liteparse import ParsedPage
from liteparse.types import LayoutCell, TextItem
from pypdfium2 import raw

from statecache.corpus.formats.typeset import END, SUB, SUPER, flattened

MARGIN = 72  # points
MIN_PAGES = 3  # that a running line is on, unless it is on all
MAX_PAGE_OFFSET = 50  # between a printed number and the page's; an invoice's number is further
_PREFIXES = ("half", "non", "self", "well")
_WORD = re.compile(r"\w+(?:-\w+)*")
_NUMERAL = re.compile(r"\d|[-\u2212](?=\d)")
_STACKED = re.compile(r"[^\w\s]*\d[\d.,:%]*(?: [^\w\s]*\d[\d.,:%]*)+")
_GAP = f"[\\s{SUPER}{SUB}{END}]*"


class Script(NamedTuple):
    before: str  # the text that leads up to it
    mark: str
    text: str


def scripts(page: pypdfium2.PdfTextPage) -> list[Script]:
    """The numbers that are raised or lowered beside the character before them."""
    text = page.get_text_range()

    def shift(first: int, second: int) -> float:
        """In ems of the first character; 0 unless the second is just after it."""
        (x, y, size, cos, sin), (x2, y2, size2, *_) = _glyph(page, first), _glyph(page, second)
        along, up = (x2 - x) * cos + (y2 - y) * sin, (y2 - y) * cos - (x2 - x) * sin
        is_next = 0 < along < 1.2 * size and size2 <= size and 0.1 < abs(up / size) < 0.7
        return up / size if is_next else 0

    found, end = [], 0
    for start in (match.start() for match in _NUMERAL.finditer(text)):
        before = start - (3 if text.endswith("\r\n", 0, start) else 1)  # a jump may pass for a line
        if before >= end and text[before].strip() and (up := shift(before, start)):
            end = start + 1
            while text[end : end + 1].strip() and abs(_rise(page, start, end)) < 0.5:
                end += 1
            lead = text[max(0, before - 15) : before + 1].rpartition("\n")[2]
            found.append(Script(lead, SUPER if up > 0 else SUB, text[start:end]))
    return found


def _glyph(page: pypdfium2.PdfTextPage, at: int) -> tuple[float, float, float, float, float]:
    """Its origin, its size, and the cosine and sine of its direction."""
    index = raw.FPDFText_GetCharIndexFromTextIndex(page, at)
    x, y, matrix = ctypes.c_double(), ctypes.c_double(), raw.FS_MATRIX()
    raw.FPDFText_GetCharOrigin(page, index, x, y)
    raw.FPDFText_GetMatrix(page, index, matrix)
    size = raw.FPDFText_GetFontSize(page, index) * math.hypot(matrix.c, matrix.d)
    angle = math.atan2(matrix.b, matrix.a)
    return x.value, y.value, size, math.cos(angle), math.sin(angle)


def _rise(page: pypdfium2.PdfTextPage, first: int, second: int) -> float:
    (x, y, _, cos, sin), (x2, y2, *_) = _glyph(page, first), _glyph(page, second)
    return (y2 - y) * cos - (x2 - x) * sin


def with_scripts(text: str, found: Sequence[Script]) -> str:
    for before, mark, script in found:
        for lead in (before, before.split()[-1]):  # the words before it may be another column's
            if match := re.search(f"({_loosely(lead)})\\s*{_loosely(script)}", text):
                text = f"{text[: match.end(1)]}{mark}{script}{END}{text[match.end() :]}"
                break
    return flattened(text)


def _loosely(text: str) -> str:
    """liteparse respaces text, and makes its quotes and dashes plain."""
    characters = "".join(text.split())
    return _GAP.join(re.escape(it) if it.isascii() or it.isalnum() else r"\S" for it in characters)


def table_rows(cells: Sequence[LayoutCell], page: ParsedPage) -> list[list[str]]:
    """Rows that share a merged cell are taken for one. Numbers, one under another, part them."""
    whole = [[cell.text for cell in cells]]
    stacked = next((cell for cell in cells if _STACKED.fullmatch(cell.text)), None)
    if not stacked or len(tops := sorted({round(it.y) for it in _items_in(stacked, page)})) < 2:
        return whole
    rows = [[""] * len(cells) for _ in tops]
    for column, cell in enumerate(cells):
        items = _items_in(cell, page)
        if "".join(it.text for it in items).replace(" ", "") != cell.text.replace(" ", ""):
            return whole
        for item in items:
            at = max(0, bisect(tops, item.y + item.height / 2) - 1)
            for row in rows if column == 0 and len(items) == 1 else [rows[at]]:
                row[column] = f"{row[column]} {item.text}".strip()
    return rows


def _items_in(cell: LayoutCell, page: ParsedPage) -> list[TextItem]:
    box = cell.bbox
    return [
        item
        for item in page.text_items
        if box
        and 0 <= item.x + item.width / 2 - box.x <= box.width
        and 0 <= item.y + item.height / 2 - box.y <= box.height
    ]


class Page(NamedTuple):
    """What is kept of a page's layout."""

    text: str
    line_ends: set[str]  # the words, or halves of words, before a hyphen at the end of a line
    line_starts: set[str]
    head: list[str]  # what stands in the top margin
    foot: list[str]

    @classmethod
    def of(cls, text: str, page: ParsedPage) -> "Page":
        items = [item for item in page.text_items if item.text.strip()]
        lowest = max((item.y for item in items), default=0)
        return cls(
            text,
            {m[1] for it in items if (m := re.search(r"([\w-]+)[-\x02]$", it.text.rstrip()[-60:]))},
            {m[0] for it in items if (m := _WORD.match(it.text.lstrip()))},
            [it.text.strip() for it in items if it.y + it.height <= MARGIN],
            [
                it.text.strip()
                for it in items
                if it.y + it.height / 2 >= page.height - MARGIN
                or (it.y == lowest > 0.8 * page.height and it.text.strip().isdigit())
            ],
        )


def mended(pages: Sequence[Page]) -> Iterator[str]:
    words = Counter(word.lower() for page in pages for word in _WORD.findall(page.text))
    for page, text in zip(pages, _without_running_lines(pages), strict=True):
        yield _with_hyphens(text, page, words) if page.line_ends else text


def _with_hyphens(text: str, page: Page, words: Counter[str]) -> str:
    """Every word that was broken at a hyphen has been joined. The document tells which had one."""

    def spelled(match: re.Match[str]) -> str:
        word = match[0]
        for at in range(1, min(len(word), 60)):
            if word[:at] in page.line_ends and word[at:] in page.line_starts:
                left, right = word[:at].lower(), word[at:].lower()
                is_compound = left in _PREFIXES or "-" in word or word[at].isupper()
                are_words = all(len(half) > 3 and words[half] for half in (left, right))
                if words[f"{left}-{right}"] or (
                    words[left + right] < 2 and (is_compound or are_words)
                ):
                    return f"{word[:at]}-{word[at:]}"
        return word

    return _WORD.sub(spelled, text)


def _without_running_lines(pages: Sequence[Page]) -> Iterator[str]:
    """A line in the margin runs if it recurs with no change but the page's number.

    liteparse would also drop those that differ in other numbers, such as each page's total.
    """
    pages_with = defaultdict(set)
    for number, page in enumerate(pages, 1):
        for form in (form for line in page.head + page.foot for form in _forms(line, number)):
            pages_with[form].add(number)
    least = max(2, min(MIN_PAGES, len(pages)))
    for number, page in enumerate(pages, 1):
        text = page.text
        for lines, end in ((page.head, 0), (page.foot, -1)):
            for line in lines:
                runs = [form for form in _forms(line, number) if len(pages_with[form]) >= least]
                is_title = end == 0 and runs == [line] and number == min(pages_with[line])
                found = [*re.finditer(rf"(?<!\S){_loosely(line)}(?!\S)", text)] if runs else []
                if found and not is_title:
                    text = text[: found[end].start()] + text[found[end].end() :]
        yield text.strip() or page.text


def _forms(line: str, page: int) -> Iterator[str]:
    yield line
    for number in re.finditer(r"\d{1,5}", line[:200]):
        if abs(offset := int(number[0]) - page) <= MAX_PAGE_OFFSET:
            yield f"{line[: number.start()]}\0{offset}{line[number.end() :]}"
