"""PDF: one document, in pages. PDFium is not thread-safe, and reads no text in pictures.

liteparse finds the columns, paragraphs and tables. pypdfium2 says why a page has no text, and where
each character stands.
"""

import re
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import BinaryIO, NamedTuple

import pypdfium2
from liteparse import LiteParse, ParsedPage
from liteparse.types import LayoutCell, TextItem
from pypdfium2 import raw

from statecache.corpus.contents import (
    MAX_TEXT_BYTES,
    Contents,
    Document,
    Options,
    Problem,
    Unreadable,
    parsing_as,
    require_within,
)
from statecache.corpus.formats import pdf_glyphs
from statecache.corpus.formats.pdf_glyphs import (
    Markings,
    StruckWord,
    is_inside,
    loosely,
    without_struck,
)
from statecache.corpus.formats.typeset import table_row
from statecache.corpus.unpack import LOCKED, require_small_streams

PAGES_NAMED = 5
BATCH_PAGES = 100
MARGIN = 72  # points
MIN_PAGES = 3  # that a running line is on, unless it is on all
MAX_PAGE_OFFSET = 50  # between a printed number and the page's; an invoice's number is further
_PREFIXES = ("half", "non", "self", "well")
_WORD = re.compile(r"\w+(?:-\w+)*")
_STACKED = re.compile(r"[^\w\s]*\d[\d.,:%]*(?: [^\w\s]*\d[\d.,:%]*)+")
_RUN_OCR = "add a text layer with OCR (ocrmypdf does that)"
# PDFium marks a hyphen that broke a word across lines with U+0002 or U+FFFE.
_CONTROL_CODES = dict.fromkeys([*range(9), *range(14, 32), 0xFFFE]) | dict.fromkeys(b"\v\f\r", "\n")
_UNMAPPED = re.compile("[\x00-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")
_EMPHASIS = re.compile(r"\\([\\*_`~])|\*+")


def read_pdf(stream: BinaryIO, options: Options) -> Contents:
    data = stream.read()
    with parsing_as("PDF"):
        require_small_streams(data)
        with closing(_open(data)) as pdf:
            count, (typed, faults) = len(pdf), _inspect(pdf)
        pages = [_Page("", set(), set(), [], [])] * count
        crossed_out = {number for number, found in typed.items() if found.struck}
        for page in _laid_out(data, count) if typed else ():
            if (number := page.page_num) in typed or page.form_fields:
                scripts, struck = typed.get(number, ([], []))
                text = "\n\n".join(filter(None, _blocks(page, struck)))
                if not (text or number in crossed_out):
                    text = page.text.strip()
                text = "\n\n".join([text, *_fields(page, text)]).translate(_CONTROL_CODES)
                pages[number - 1] = _Page.of(pdf_glyphs.with_scripts(text, scripts), page)
        texts = [*_cleaned(pages)]
    scanned, garbled = faults["scanned"], faults["garbled"]
    lost = (number for number in typed if not (texts[number - 1] or number in crossed_out))
    damaged = sorted([*faults["damaged"], *lost])

    if left_in := [number for number, found in typed.items() if found.struck]:
        yield Problem(
            f"some struck-out text on {_listed(left_in)} may be read as if it stood; "
            "save a copy without it"
        )
    if damaged:
        yield Problem(f"it is damaged on {_listed(damaged)}; replace it")
    if garbled:
        yield Problem(
            f"its fonts do not say what letters they draw on {_listed(garbled)}; {_RUN_OCR}"
        )
    if any(texts):
        yield Document("\f".join(texts), paged=True)
        if scanned not in ([], [1]):  # a first page alone is a cover
            yield Problem(f"it has a scan or picture but no text on {_listed(scanned)}; {_RUN_OCR}")
    elif scanned:
        yield Problem(f"it is scanned: its pages are pictures, with no text; {_RUN_OCR}")
    elif not (damaged or garbled):
        yield Problem(f"it has no text: its pages are blank, drawn or scanned; {_RUN_OCR}")


def _open(data: bytes) -> pypdfium2.PdfDocument:
    try:
        return pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code == raw.FPDF_ERR_PASSWORD:
            raise Unreadable(LOCKED) from error
        if error.err_code == raw.FPDF_ERR_SECURITY:
            raise Unreadable("it is locked by DRM or a certificate; get an open copy") from error
        if error.err_code == raw.FPDF_ERR_FORMAT:
            raise Unreadable("it is damaged, or is not PDF; replace or move it") from error
        raise


def _inspect(pdf: pypdfium2.PdfDocument) -> tuple[dict[int, Markings], dict[str, list[int]]]:
    """The pages that have text, each with its markings; and the others, by their fault."""
    typed, faults, length = {}, defaultdict(list), 0
    for number in range(1, len(pdf) + 1):
        try:
            with closing(pdf[number - 1]) as page:
                text = "".join((characters := page.get_textpage()).get_text_bounded().split())
                if 2 * len(_UNMAPPED.findall(text)) > len(text):
                    faults["garbled"].append(number)
                elif text:
                    typed[number] = pdf_glyphs.markings(characters)
                elif any(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])):
                    faults["scanned"].append(number)
            require_within(length := length + len(text), MAX_TEXT_BYTES, "its text is")
        except pypdfium2.PdfiumError:
            faults["damaged"].append(number)
    return typed, faults


def _laid_out(data: bytes, count: int) -> Iterator[ParsedPage]:
    parser = LiteParse(
        ocr_enabled=False,
        quiet=True,
        num_workers=1,
        max_pages=count,
        continue_on_page_error=True,
        preserve_very_small_text=True,
        keep_headers_footers=True,
        extract_blocks=True,
        extract_form_fields=True,
        extract_links=False,
        image_mode="off",
    )
    # It would hand what does not begin as a PDF to other programs, to convert.
    for batch in parser.parse_batches(data[data.index(b"%PDF") :], BATCH_PAGES):
        yield from batch.result.pages


def _blocks(page: ParsedPage, struck: list[StruckWord]) -> Iterator[str]:
    for block in page.blocks or ():
        if block.kind == "table":
            rows = [block.header or [], *(block.rows or ())]
            for cell in (cell for cells in rows for cell in cells):
                cell.text = without_struck(cell.text, cell.bbox, struck)
            lines = (table_row(row) for cells in rows for row in _table_rows(cells, page))
            yield "\n".join(filter(None, lines))
        elif block.lines:
            yield without_struck("\n".join(block.lines), block.bbox, struck)
        elif text := _EMPHASIS.sub(lambda mark: mark[1] or "", block.text or ""):
            marker = f"{block.marker if block.ordered else '-'} " * (block.kind == "list_item")
            text = without_struck(marker + text, block.bbox, struck)
            yield "" if text == marker.strip() else text


def _fields(page: ParsedPage, text: str) -> Iterator[str]:
    """What a form holds that is not drawn as text: ticks, and values that a program filled in."""
    for field in page.form_fields or ():
        name = field.alternate_name or field.name or "field"
        if field.checked:
            yield f"{name}: {field.export_value or field.value}"
        elif field.checked is None and "".join((field.value or "").split()[:1]) not in text:
            yield f"{name}: {field.value}"


def _listed(numbers: list[int]) -> str:
    named, others = ", ".join(map(str, numbers[:PAGES_NAMED])), len(numbers[PAGES_NAMED:])
    return f"page{'s' * (len(numbers) > 1)} {named}" + f" and {others:,} more" * (others > 0)


def _table_rows(cells: Sequence[LayoutCell], page: ParsedPage) -> list[list[str]]:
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
    items = page.text_items
    return [it for it in items if is_inside(it.x + it.width / 2, it.y + it.height / 2, cell.bbox)]


class _Page(NamedTuple):
    """What is kept of a page's layout."""

    text: str
    line_ends: set[str]  # the words, or halves of words, before a hyphen at the end of a line
    line_starts: set[str]
    head: list[str]  # what stands in the top margin
    foot: list[str]

    @classmethod
    def of(cls, text: str, page: ParsedPage) -> "_Page":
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


def _cleaned(pages: Sequence[_Page]) -> Iterator[str]:
    """Their texts, with true hyphens restored, and without running headers and footers."""
    words = Counter(word.lower() for page in pages for word in _WORD.findall(page.text))
    for page, text in zip(pages, _without_running_lines(pages), strict=True):
        yield _with_hyphens(text, page, words) if page.line_ends else text


def _with_hyphens(text: str, page: _Page, words: Counter[str]) -> str:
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


def _without_running_lines(pages: Sequence[_Page]) -> Iterator[str]:
    """A line in the margin runs if it recurs with no change but the page's number.

    liteparse would also drop those that differ in other numbers, such as each page's total.
    """
    pages_with = defaultdict(set)
    for number, page in enumerate(pages, 1):
        for form in (form for line in page.head + page.foot for form in _forms(line, number)):
            pages_with[form].add(number)
    minimum = max(2, min(MIN_PAGES, len(pages)))
    for number, page in enumerate(pages, 1):
        text = page.text
        for lines, end in ((page.head, 0), (page.foot, -1)):
            for line in lines:
                runs = [form for form in _forms(line, number) if len(pages_with[form]) >= minimum]
                is_title = end == 0 and runs == [line] and number == min(pages_with[line])
                found = [*re.finditer(rf"(?<!\S){loosely(line)}(?!\S)", text)] if runs else []
                if found and not is_title:
                    text = text[: found[end].start()] + text[found[end].end() :]
        yield text.strip() or page.text


def _forms(line: str, page: int) -> Iterator[str]:
    yield line
    for number in re.finditer(r"\d{1,5}", line[:200]):
        if abs(offset := int(number[0]) - page) <= MAX_PAGE_OFFSET:
            yield f"{line[: number.start()]}\0{offset}{line[number.end() :]}"
