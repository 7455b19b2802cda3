"""PDF: one document, in pages. PDFium is not thread-safe, and reads no text in pictures."""

from contextlib import closing
from typing import BinaryIO

import pypdfium2
from pypdfium2 import raw

from statecache.corpus.contents import (
    MAX_TEXT_BYTES,
    Contents,
    Document,
    Options,
    Problem,
    Unreadable,
    naming_damage,
    require_within,
)
from statecache.corpus.unpack import LOCKED

PAGES_NAMED = 5
_RUN_OCR = "add a text layer with OCR (ocrmypdf does that)"
# PDFium marks a hyphen that broke a word across lines with U+0002 or U+FFFE.
_CONTROL_CODES = dict.fromkeys([*range(9), *range(14, 32), 0xFFFE]) | dict.fromkeys(b"\v\f\r", "\n")


def read(stream: BinaryIO, options: Options) -> Contents:
    pages: list[str] = []
    scanned: list[int] = []
    damaged: list[int] = []
    length = 0
    with naming_damage("PDF"), closing(_open(stream)) as pdf:
        for number in range(1, len(pdf) + 1):
            text = ""
            try:
                with closing(pdf[number - 1]) as page:
                    text = _text(page)
                    if not text and any(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])):
                        scanned.append(number)
            except pypdfium2.PdfiumError:
                damaged.append(number)
            pages.append(text)
            require_within(length := length + len(text), MAX_TEXT_BYTES, "its text is")

    if damaged:
        yield Problem(f"it is damaged on {_listed(damaged)}; replace it")
    if length:
        yield Document("\f".join(pages), paged=True)
        if scanned not in ([], [1]):  # a first page alone is a cover
            yield Problem(f"it has a scan or picture but no text on {_listed(scanned)}; {_RUN_OCR}")
    elif scanned:
        yield Problem(f"it is scanned: its pages are pictures, with no text; {_RUN_OCR}")
    elif not damaged:
        yield Problem(f"it has no text: its pages are blank, drawn or scanned; {_RUN_OCR}")


def _open(stream: BinaryIO) -> pypdfium2.PdfDocument:
    try:
        return pypdfium2.PdfDocument(stream)
    except pypdfium2.PdfiumError as error:
        if error.err_code == raw.FPDF_ERR_PASSWORD:
            raise Unreadable(LOCKED) from error
        if error.err_code == raw.FPDF_ERR_SECURITY:
            raise Unreadable("it is locked by DRM or a certificate; get an open copy") from error
        if error.err_code == raw.FPDF_ERR_FORMAT:
            raise Unreadable("it is damaged, or is not PDF; replace or move it") from error
        raise


def _text(page: pypdfium2.PdfPage) -> str:
    text = page.get_textpage().get_text_bounded()
    return text.replace("\r\n", "\n").translate(_CONTROL_CODES).strip()


def _listed(numbers: list[int]) -> str:
    named, others = ", ".join(map(str, numbers[:PAGES_NAMED])), len(numbers[PAGES_NAMED:])
    return f"page{'s' * (len(numbers) > 1)} {named}" + f" and {others:,} more" * (others > 0)
