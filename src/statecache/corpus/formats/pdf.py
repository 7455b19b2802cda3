"""PDF: one document, in pages. PDFium is not thread-safe, and reads no text in pictures.

liteparse finds the columns, paragraphs and tables. pypdfium2 says why a page has no text, and where
each character stands.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from typing import BinaryIO

import pypdfium2
from liteparse import LiteParse, ParsedPage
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
from statecache.corpus.formats.pdf_mending import (
    Page,
    Script,
    mended,
    scripts,
    table_rows,
    with_scripts,
)
from statecache.corpus.formats.typeset import table_row
from statecache.corpus.unpack import LOCKED, require_small_streams

PAGES_NAMED = 5
BATCH_PAGES = 100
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
            count, (typed, faults) = len(pdf), _survey(pdf)
        pages = [Page("", set(), set(), [], [])] * count
        for page in _laid_out(data, count) if typed else ():
            if (found := typed.get(page.page_num)) is not None or page.form_fields:
                text = "\n\n".join(filter(None, _blocks(page))) or page.text.strip()
                text = "\n\n".join([text, *_fields(page, text)]).translate(_CONTROL_CODES)
                pages[page.page_num - 1] = Page.of(with_scripts(text, found or []), page)
        texts = [*mended(pages)]
    scanned, garbled = faults["scanned"], faults["garbled"]
    damaged = sorted([*faults["damaged"], *(number for number in typed if not texts[number - 1])])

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


def _survey(pdf: pypdfium2.PdfDocument) -> tuple[dict[int, list[Script]], dict[str, list[int]]]:
    """The pages that have text, each with its raised numbers; and the others, by their fault."""
    typed, faults, length = {}, defaultdict(list), 0
    for number in range(1, len(pdf) + 1):
        try:
            with closing(pdf[number - 1]) as page:
                text = "".join((characters := page.get_textpage()).get_text_bounded().split())
                if 2 * len(_UNMAPPED.findall(text)) > len(text):
                    faults["garbled"].append(number)
                elif text:
                    typed[number] = scripts(characters)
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


def _blocks(page: ParsedPage) -> Iterator[str]:
    for block in page.blocks or ():
        if block.kind == "table":
            rows = [block.header or [], *(block.rows or ())]
            lines = (table_row(row) for cells in rows for row in table_rows(cells, page))
            yield "\n".join(filter(None, lines))
        elif block.lines:
            yield "\n".join(block.lines)
        elif text := _EMPHASIS.sub(lambda mark: mark[1] or "", block.text or ""):
            marker = block.marker if block.ordered else "-"
            yield f"{marker} {text}" if block.kind == "list_item" else text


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
