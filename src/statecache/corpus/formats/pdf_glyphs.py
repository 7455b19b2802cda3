"""What liteparse's text lacks, found from PDFium's glyphs: superscripts, and what is struck out.

A PDF has no such styles. A superscript is a glyph off the baseline, and a strikethrough is a thin
path, or an annotation, that lies across some glyphs.
"""

import ctypes
import math
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import NamedTuple

import pypdfium2
from liteparse.types import AnnotationRect
from pypdfium2 import raw

from statecache.corpus.formats.typeset import END, SUB, SUPER, flattened

CONTEXT_CHARS = 200
MAX_LINE_POINTS = 4  # of a stroke that strikes text out
_NUMERAL = re.compile(r"\d|[-\u2212](?=\d)")
_GAP = f"[\\s{SUPER}{SUB}{END}]*"
_ASTRAL = re.compile("[\U00010000-\U0010ffff]")

Box = tuple[float, float, float, float]  # left, bottom, right, top


class Script(NamedTuple):
    before: str  # the text that leads up to it
    mark: str
    text: str


class StruckWord(NamedTuple):
    text: str
    before: str  # this and the next have no spaces
    after: str
    x: int  # in points from the top left, as liteparse has it
    y: int


class Markings(NamedTuple):
    scripts: list[Script]
    struck: list[StruckWord]


def markings(page: pypdfium2.PdfTextPage) -> Markings:
    text = _ASTRAL.sub(" \ufffd", page.get_text_range())  # PDFium counts such a character as two
    struck = _struck(page, text)
    return Markings(_scripts(page, text, struck), [*_struck_words(page, text, struck)])


def _scripts(page: pypdfium2.PdfTextPage, text: str, struck: Container[int]) -> list[Script]:
    """The numbers that are raised or lowered beside the character before them."""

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
            kept = (text[at] for at in range(max(0, before - 15), before + 1) if at not in struck)
            lead = "".join(kept).rpartition("\n")[2]
            if lead.strip() and start not in struck:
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


def _struck(page: pypdfium2.PdfTextPage, text: str) -> dict[int, tuple[float, float]]:
    """The centres of the glyphs that are struck out, by their places in `text`."""
    lines = [box for box in _lines(page.page) if page.get_text_bounded(*box).strip()]
    places = (at for at, character in enumerate(text) if lines and character.strip())
    glyphs = {at: (*_glyph(page, at), *_centre(page, at)) for at in places}
    struck: dict[int, tuple[float, float]] = {}
    for left, bottom, right, top in lines:
        mid_x, mid_y, crossed = (left + right) / 2, (bottom + top) / 2, {}
        for at, (x, y, size, cos, sin, centre_x, centre_y) in glyphs.items():
            # An underline is below the baseline, and an overline above the small letters.
            if 0.15 * size < (mid_y - y) * cos - (mid_x - x) * sin < 0.5 * size:
                along = (centre_x - mid_x) * cos + (centre_y - mid_y) * sin
                if 2 * abs(along) < (right - left) * abs(cos) + (top - bottom) * abs(sin):
                    crossed[at] = along
        # It begins and ends with its text, unlike a rule or a chart's grid line behind a label.
        if crossed:
            em = max(glyphs[at][2] for at in crossed)
            extent = max(crossed.values()) - min(crossed.values())
            if max(right - left, top - bottom) < min(extent + 2 * em, 1.5 * em * len(crossed)):
                struck |= {at: glyphs[at][-2:] for at in crossed}
    return struck


def _lines(page: pypdfium2.PdfPage) -> Iterator[Box]:
    """The thin paths, and the areas of StrikeOut annotations."""
    for path in page.get_objects([raw.FPDF_PAGEOBJ_PATH]):
        with suppress(pypdfium2.PdfiumError):  # it has no bounds
            box = path.get_bounds()
            while path := path.container:
                box = path.get_matrix().on_rect(*box)
            thickness, length = sorted((box[2] - box[0], box[3] - box[1]))
            if thickness < min(MAX_LINE_POINTS, length / 1.5):
                yield box
    for number in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation, quad = raw.FPDFPage_GetAnnot(page, number), raw.FS_QUADPOINTSF()
        if raw.FPDFAnnot_GetSubtype(annotation) == raw.FPDF_ANNOT_STRIKEOUT:
            for at in range(raw.FPDFAnnot_CountAttachmentPoints(annotation)):
                raw.FPDFAnnot_GetAttachmentPoints(annotation, at, quad)
                xs, ys = (quad.x1, quad.x2, quad.x3, quad.x4), (quad.y1, quad.y2, quad.y3, quad.y4)
                yield min(xs), min(ys), max(xs), max(ys)
        raw.FPDFPage_CloseAnnot(annotation)


def _centre(page: pypdfium2.PdfTextPage, at: int) -> tuple[float, float]:
    box = raw.FS_RECTF()
    raw.FPDFText_GetLooseCharBox(page, raw.FPDFText_GetCharIndexFromTextIndex(page, at), box)
    return (box.left + box.right) / 2, (box.bottom + box.top) / 2


def _struck_words(
    page: pypdfium2.PdfTextPage, text: str, struck: dict[int, tuple[float, float]]
) -> Iterator[StruckWord]:
    only = "".join(it if at in struck else " " for at, it in enumerate(text)) if struck else ""
    size, x, y = [*map(round, page.page.get_size())], ctypes.c_int(), ctypes.c_int()
    for word in re.finditer(r"[^\s\x02\ufffe]+", only):  # those two are hyphens that broke a word
        start, end = word.span()
        raw.FPDF_PageToDevice(page.page, 0, 0, *size, 0, *struck[start], x, y)
        context = text[max(0, start - CONTEXT_CHARS) : start], text[end : end + CONTEXT_CHARS]
        before, after = ("".join(it.split()) for it in context)
        yield StruckWord(word[0], before, after, x.value, y.value)


def without_struck(text: str, box: AnnotationRect | None, struck: list[StruckWord]) -> str:
    """The text of a block or a cell, less the struck words in its box, which leave the list."""
    words = [it for it in struck if is_inside(it.x, it.y, box)]
    if not words:
        return text
    text = text.replace("~~", "")  # liteparse puts these around a line that is mostly struck
    places = [at for at, character in enumerate(text) if character.strip()]
    solid, marked = "".join(text.split()), [*text]
    for word in words:
        # The same word may also stand unstruck, so the longest common context decides.
        starts = (it.start() for it in re.finditer(f"(?={loosely(word.text)})", solid))
        fits = [(marked[places[at]] != "\0", _shared_context(word, solid, at), at) for at in starts]
        if fits:
            struck.remove(word)
            for at in places[max(fits)[-1] :][: len(word.text)]:
                marked[at] = "\0"
    return re.sub(r"(?<!\S)\0[\0 ]*|\0(?: *\0)*", "", "".join(marked)).rstrip()


def _shared_context(word: StruckWord, text: str, start: int) -> int:
    pairs = (word.before[::-1], text[:start][::-1]), (word.after, text[start + len(word.text) :])
    return sum(len(commonprefix(pair)) for pair in pairs)  # noqa: RUF071


def is_inside(x: float, y: float, box: AnnotationRect | None) -> bool:
    return box is not None and 0 <= x - box.x <= box.width and 0 <= y - box.y <= box.height


def with_scripts(text: str, found: Sequence[Script]) -> str:
    for before, mark, script in found:
        for lead in (before, before.split()[-1]):  # the words before it may be another column's
            if match := re.search(f"({loosely(lead)})\\s*{loosely(script)}", text):
                text = f"{text[: match.end(1)]}{mark}{script}{END}{text[match.end() :]}"
                break
    return flattened(text)


def loosely(text: str) -> str:
    """liteparse respaces text, and makes its quotes and dashes plain."""
    characters = "".join(text.split())
    return _GAP.join(re.escape(it) if it.isascii() or it.isalnum() else r"\S" for it in characters)
