"""What anydoc makes of DOCX, ODT and RTF, marked as in Markdown, which the chunker knows.

anydoc resolves styles, numbering, merged cells and formulas, but tells only bold, italic and struck
text apart. We have no use for the first two, so each reader restyles its file beforehand: raised
text as bold, lowered text as italic, and hidden text as struck.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

import anydoc

from statecache.corpus.contents import Unreadable
from statecache.corpus.typeset import (
    LEVEL,
    LOWERED,
    RAISED,
    flattened,
    list_marker,
    repeated,
    table_row,
    term,
)
from statecache.corpus.unpack import LOCKED

_NUMBERING = {
    "decimal": "1",
    "lower_alpha": "a",
    "upper_alpha": "A",
    "lower_roman": "i",
    "upper_roman": "I",
}
_GROUP = r"\{([^{}]*)\}"
_LATEX = re.compile(rf"\\frac{_GROUP}{_GROUP}|(?<!\\frac)(?<!\}}){_GROUP}")


def text_of(data: bytes, kind: anydoc.Format) -> str:
    try:
        document = anydoc.to_document(data, kind)  # unlike `to_markdown`, it never uses the network
    except anydoc.EncryptedError as error:
        raise Unreadable(LOCKED) from error
    except anydoc.ResourceLimitError as error:
        raise Unreadable(f"it is over a limit ({error}); split it") from error
    blocks = chain(document.blocks, *(note.blocks for note in document.notes))
    return flattened("\n\n".join(_blocks(blocks)))


def _blocks(blocks: Iterable[anydoc.Block]) -> Iterator[str]:
    for block in blocks:
        if (listing := block.list) is not None:
            yield from _items(listing)
        elif (table := block.table) is not None:
            yield from _table(table)
        elif (inner := block.blocks) is not None:
            yield from _blocks(inner)
        elif block.kind == "math":
            yield _formula(block.text or "")
        elif text := (block.text or _inlines(block.content or ())).strip():
            yield f"{'#' * (block.level or 1)} {text}" if block.kind == "heading" else text


def _inlines(inlines: Iterable[anydoc.Inline]) -> str:
    pieces: list[str] = []
    for inline in inlines:
        text, style = inline.text or "", inline.style
        if inline.kind == "link":
            text = _inlines(inline.content or ())
        elif inline.kind == "line_break":
            text = "\n"
        elif inline.kind == "checkbox":
            text = "[x] " if inline.checked else "[ ] "
        elif inline.kind == "math":
            text = " " * ("".join(pieces[-1:])[-1:].isdigit()) + _formula(text)
        elif style and style.strike:
            text = ""
        elif style and (style.bold or style.italic) and text.strip():
            text = (RAISED if style.bold else LOWERED) + text + LEVEL
        pieces.append(text)
    return "".join(pieces)


def _formula(latex: str) -> str:
    """Fractions and powers as people type them; the rest stays LaTeX."""

    def plain(match: re.Match[str]) -> str:
        before = match.string[match.start() - 1 : match.start()]
        if match[3] is None:
            return " " * before.isalnum() + f"{term(match[1])}/{term(match[2])}"
        if before in ("^", "_"):
            return term(match[3])
        return f"({match[3]})" if before.isalpha() else match[3]

    changes = 1
    while changes:
        latex, changes = _LATEX.subn(plain, latex)
    return latex


def _items(listing: anydoc.List) -> Iterator[str]:
    for number, item in enumerate(listing.items, listing.start):
        texts = _blocks(item.blocks)
        if first := next(texts, None):
            style = _NUMBERING.get(listing.marker)
            marker = list_marker(number, style) if style else "-"
            yield f"{item.marker_label or marker} {first}"
            yield from texts


def _table(table: anydoc.Table) -> Iterator[str]:
    grid = table.grid
    if table.kind == "layout":
        yield from _blocks(b for row in grid for slot in row if slot.cell for b in slot.cell.blocks)
        return
    rows: list[list[str]] = []
    for slots in grid:
        rows.append(row := [])
        for slot in slots:
            if cell := slot.cell:
                row.append(" ".join(" ".join(_blocks(cell.blocks)).split()))
                if cell.col_span == len(slots):  # a banner across the table
                    break
            else:
                row += map(repeated, rows[slot.origin_row or 0][slot.origin_col or 0 :][:1])
    if text := "\n".join(filter(None, map(table_row, rows))):
        yield text
