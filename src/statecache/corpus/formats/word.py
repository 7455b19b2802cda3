"""DOCX, with headings, lists and tables marked as in Markdown, where the chunker knows them."""

import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import docx
from docx.opc.constants import RELATIONSHIP_TYPE
from docx.oxml import parse_xml
from docx.oxml.ns import qn

from statecache.corpus.contents import (
    Contents,
    Document,
    Options,
    Problem,
    Unreadable,
    naming_damage,
)
from statecache.corpus.unpack import open_zip, require_parsable

Element = Any  # lxml's, which has no types

_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_PARAGRAPH, _TABLE, _ROW, _CELL, _TEXT = map(qn, ("w:p", "w:tbl", "w:tr", "w:tc", "w:t"))
_TEXT_BOX, _MATH_TEXT = qn("w:txbxContent"), qn("m:t")
_CHARACTERS = {qn("w:tab"): "\t", qn("w:br"): "\n", qn("w:cr"): "\n", qn("w:noBreakHyphen"): "-"}
_INLINE = (_TEXT, _MATH_TEXT, _TEXT_BOX, *_CHARACTERS)
_UNSEEN = {
    *map(qn, ("w:del", "w:moveFrom", "w:pPr")),  # tracked deletions, and tab stops
    "{http://schemas.openxmlformats.org/markup-compatibility/2006}Fallback",  # a second copy
}
_STYLE, _NUMBERING = (f"{qn('w:pPr')}/{qn(tag)}" for tag in ("w:pStyle", "w:numPr"))
_AFTER_BODY = (RELATIONSHIP_TYPE.FOOTNOTES, RELATIONSHIP_TYPE.ENDNOTES, RELATIONSHIP_TYPE.FOOTER)


def read(stream: BinaryIO, options: Options) -> Contents:
    if stream.read(len(_OLE_SIGNATURE)) == _OLE_SIGNATURE:
        raise Unreadable("it is locked with a password, or is an old .doc; save it as plain DOCX")
    with naming_damage("DOCX"):
        members = open_zip(stream).infolist()
        require_parsable(m for m in members if m.filename.lower().endswith((".xml", ".rels")))
        document = docx.Document(stream)
        marks = {style.style_id: _mark(style.name or "") for style in document.styles}
        parts = [
            *_parts(document, RELATIONSHIP_TYPE.HEADER),
            document.element,
            *(part for relation in _AFTER_BODY for part in _parts(document, relation)),
        ]
        # Sections often have the same header.
        texts = dict.fromkeys("\n\n".join(_blocks(part, marks)) for part in parts)
        title = _title(document)
    if text := "\n\n".join(filter(None, texts)):
        yield Document(text, metadata=json.dumps({"title": title}) if title else None)
    elif any(member.filename.startswith("word/media/") for member in members):
        yield Problem("it holds pictures but no text; read them with OCR")


def _title(document: Any) -> str:
    """python-docx makes one up for a file that has no properties."""
    relations = document.part.package.rels.values()
    has_properties = any(r.reltype == RELATIONSHIP_TYPE.CORE_PROPERTIES for r in relations)
    return document.core_properties.title if has_properties else ""


def _parts(document: Any, relation: str) -> Iterator[Element]:
    related = (r.target_part for r in document.part.rels.values() if r.reltype == relation)
    return (parse_xml(part.blob) for part in sorted(related, key=lambda part: part.partname))


def _mark(style_name: str) -> str:
    if heading := re.fullmatch(r"title|heading ([1-6])", style_name, re.IGNORECASE):
        return "#" * int(heading[1] or 1) + " "
    return "- " if style_name.lower().startswith(("list bullet", "list number")) else ""


def _outermost(parent: Element, *tags: str) -> Iterator[Element]:
    """Looks inside content controls, links and tracked insertions, as python-docx does not."""
    for child in parent:
        if child.tag in tags:
            yield child
        elif child.tag not in _UNSEEN:
            yield from _outermost(child, *tags)


def _blocks(parent: Element, marks: dict[str, str]) -> Iterator[str]:
    for block in _outermost(parent, _PARAGRAPH, _TABLE):
        if block.tag == _TABLE:
            if table := "\n".join(_table_rows(block)):
                yield table
        elif text := "".join(map(_inline_text, _outermost(block, *_INLINE))).strip():
            style = block.find(_STYLE)
            mark = marks.get(style.get(qn("w:val"))) if style is not None else ""
            yield (mark or "- " * (block.find(_NUMBERING) is not None)) + text


def _inline_text(element: Element) -> str:
    if element.tag == _TEXT_BOX:
        return "\n" + "\n".join(_blocks(element, {})) + "\n"
    return _CHARACTERS.get(element.tag) or element.text or ""


def _table_rows(table: Element) -> Iterator[str]:
    for row in _outermost(table, _ROW):
        cells = [_cell_text(cell) for cell in _outermost(row, _CELL)]
        if any(cells):
            yield f"| {' | '.join(cells)} |"


def _cell_text(cell: Element) -> str:
    is_covered = cell.vMerge == "continue"  # by the cell above, with which it was merged
    return "" if is_covered else " ".join(" ".join(_blocks(cell, {})).split())
