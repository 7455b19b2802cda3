"""DOCX, ODT and RTF, read by anydoc and marked as in Markdown, which the chunker knows.

anydoc resolves styles, numbering, merged cells and formulas, but tells only bold, italic and struck
text apart. We have no use for the first two, so each reader restyles its file beforehand: raised
text as bold, lowered text as italic, and hidden text as struck.
"""

import posixpath
import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import BinaryIO
from zipfile import ZipFile

import anydoc
from lxml import etree

from statecache.corpus.contents import Contents, Document, Options, Problem, Unreadable, parsing_as
from statecache.corpus.formats.typeset import (
    flattened,
    list_marker,
    repeated,
    styled,
    table_row,
    term,
)
from statecache.corpus.readers import kind_of, read_nested
from statecache.corpus.unpack import (
    LOCKED,
    OLE_SIGNATURE,
    Element,
    attribute,
    markup_parts,
    odf_shift,
    open_zip,
    parse_xml,
    read_part,
    repacked,
    require_open_document,
    title_in,
)

_NUMBERING = {
    "decimal": "1",
    "lower_alpha": "a",
    "upper_alpha": "A",
    "lower_roman": "i",
    "upper_roman": "I",
}
_GROUP = r"\{([^{}]*)\}"
_LATEX = re.compile(rf"\\frac{_GROUP}{_GROUP}|(?<!\\frac)(?<!\}}){_GROUP}")

MAX_SCRIPT_CHARS = 12
_OFF = ("0", "false", "off")
_HIDDEN = ("vanish", "strike", "dstrike")
# Most of what Word writes, and it would count towards anydoc's limit on elements.
_COSMETIC_TAGS = (
    "bCs color iCs ind jc kern lang noProof proofErr shd spacing sz szCs tabs tcBorders tcMar tcW"
)
_SYMBOLS = {  # what the Symbol font draws, at its own codes and at their private-use copies
    offset + ord(code): drawn
    for code, drawn in zip(
        "abcdefghiklmnopqrstuwxyzDFGLPQSWXY£³´¸¹»°±·®¥-",  # noqa: RUF001
        "αβχδεφγηικλμνοπθρστυωξψζΔΦΓΛΠΘΣΩΞΨ≤≥×÷≠≈°±•→∞-",  # noqa: RUF001
        strict=True,
    )
    for offset in (0, 0xF000)
}

_ODF = "{urn:oasis:names:tc:opendocument:xmlns:%s:1.0}"
_FO, _STYLE, _TEXT = (_ODF % name for name in ("xsl-fo-compatible", "style", "text"))

# In RTF a control word may be followed by 0, which turns it off.
_RTF_RESTYLED = {
    b"super": rb"\i0\b",
    b"sub": rb"\b0\i",
    b"nosupersub": rb"\b0\i0",
    b"up": rb"\b",
    b"dn": rb"\i",
    b"v": rb"\strike",
    b"deleted": rb"\strike",
    b"b": rb"\expnd",  # of no consequence to the text
    b"i": rb"\expnd",
}
_RTF_CONTROL = re.compile(rb"\\\\|\\(%s)(?![a-zA-Z])" % b"|".join(_RTF_RESTYLED))


def _text_of(data: bytes, kind: anydoc.Format) -> str:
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
        elif style:
            shift = (1 if style.bold else -style.italic) if text.strip() else 0
            text = styled(text, shift, is_struck=style.strike)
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


def read_docx(stream: BinaryIO, options: Options) -> Contents:
    """anydoc reads the body, so headers, footers and embedded parts are moved into it first."""
    if stream.read(len(OLE_SIGNATURE)) == OLE_SIGNATURE:
        raise Unreadable("it is locked with a password, or is an old .doc; save it as plain DOCX")
    with parsing_as("DOCX"):
        archive = open_zip(stream)
        names = markup_parts(archive)
        [main] = _related(archive, "", "officeDocument").values()
        parts = {
            name: parse_xml(archive, name)
            for name in names
            if name == main or name.endswith(("styles.xml", "notes.xml"))
        }
        body = parts[main].find("{*}body")
        body[:0] = _headers_or_footers(archive, main, "header")
        body.extend(_headers_or_footers(archive, main, "footer"))
        yield from _embed(archive, main, body, options)
        for part in parts.values():
            _restyle_docx(part)
        text = _text_of(repacked(archive, names, parts), "docx")
        title = title_in(archive, "docProps/core.xml")
    yield from _document(text, title, archive, "word/media/")


def _document(text: str, title: str | None, archive: ZipFile, picture_folder: str) -> Contents:
    if text:
        yield Document(text).with_metadata(title=title)
    elif any(name.startswith(picture_folder) for name in archive.namelist()):
        yield Problem("it holds pictures but no text; read them with OCR")


def _related(archive: ZipFile, part: str, relation: str) -> dict[str, str]:
    """The names of the parts that `part` has this relation to, by the relation's id."""
    folder, name = posixpath.split(part)
    path = posixpath.join(folder, "_rels", f"{name}.rels")
    return {
        it.get("Id"): posixpath.normpath(posixpath.join(folder, it.get("Target"))).lstrip("/")
        for it in (parse_xml(archive, path) if not part or path in archive.NameToInfo else ())
        if it.get("Type", "").endswith(f"/{relation}") and it.get("TargetMode") != "External"
    }


def _headers_or_footers(archive: ZipFile, main: str, relation: str) -> list[Element]:
    names = sorted({*_related(archive, main, relation).values()} & archive.NameToInfo.keys())
    parts = (parse_xml(archive, name) for name in names)
    distinct = {"".join(part.itertext()): part for part in parts}  # sections often share theirs
    return [block for part in distinct.values() for block in part]


def _embed(archive: ZipFile, main: str, body: Element, options: Options) -> Iterator[Problem]:
    """Programs that write reports put in HTML, RTF or DOCX whole, for Word to convert."""
    targets = _related(archive, main, "aFChunk")
    for chunk in [*body.iter("{*}altChunk")]:
        name = targets.pop(attribute(chunk, "id"), None)
        if name and not kind_of(name):
            yield Problem(f"its part {name} is of a kind that is not read; save it again in Word")
        for item in read_nested(name, read_part(archive, name), options) if name else ():
            if isinstance(item, Problem):
                yield Problem(f"its part {name}: {item.reason}")
                continue
            for text in item.text.split("\n\n"):
                chunk.addprevious(paragraph := _new_element(chunk, "p"))
                paragraph.append(run := _new_element(chunk, "r"))
                for line in text.splitlines():
                    run.extend([words := _new_element(chunk, "t"), _new_element(chunk, "br")])
                    words.text = "".join(c if c >= " " else " " for c in line)


def _restyle_docx(part: Element) -> None:
    etree.strip_elements(part, *(f"{{*}}{tag}" for tag in _COSMETIC_TAGS.split()))
    shifted = (run for it in part.iter("{*}position") for run in it.iterancestors("{*}r"))
    for paragraph in {run.getparent() for run in shifted}:
        _mark_scripts(paragraph)
    for style in part.iter("{*}rPr"):
        values = {it.tag.rpartition("}")[2]: attribute(it, "val") for it in style.iter("{*}*")}
        for old in [*style.iterchildren("{*}b", "{*}i", *(f"{{*}}{tag}" for tag in _HIDDEN))]:
            style.remove(old)
        new = {}
        if shift := values.get("vertAlign"):
            new = {"b": shift == "superscript", "i": shift == "subscript"}
        if unseen := [values[tag] not in _OFF for tag in _HIDDEN if tag in values]:
            new["strike"] = any(unseen)
        for tag, is_on in new.items():
            style.append(flag := _new_element(style, tag))
            flag.set(flag.tag.removesuffix(tag) + "val", str(int(is_on)))
    for symbol in [*part.iter("{*}sym")]:  # left out, it would turn 5 µm into 5 m
        symbol.getparent().replace(symbol, text := _new_element(symbol, "t"))
        code = max(32, int(attribute(symbol, "char") or "0", 16))
        is_symbol = attribute(symbol, "font") == "Symbol"
        text.text = _SYMBOLS.get(code, chr(code)) if is_symbol else chr(code)
    for fonts in part.iter("{*}rFonts"):
        if attribute(fonts, "ascii") == "Symbol":
            for text in fonts.getparent().itersiblings("{*}t"):
                text.text = (text.text or "").translate(_SYMBOLS)
    for ruby in [*part.iter("{*}ruby")]:  # its base stays, in the run around it
        ruby.getparent().replace(ruby, base := _new_element(ruby, "t"))
        base.text = "".join(it.text or "" for it in ruby.iterfind("{*}rubyBase//{*}t"))


def _mark_scripts(paragraph: Element) -> None:
    """LibreOffice and converters raise a power by its position. Longer text is only aligned so."""
    for shift, group in groupby(paragraph.iterchildren("{*}r"), _half_points_up):
        runs = [*group]
        length = sum(len(it.text or "") for run in runs for it in run.iter("{*}t"))
        for run in runs if abs(shift) > 1 and length <= MAX_SCRIPT_CHARS else ():
            run.find("{*}rPr").append(mark := _new_element(run, "vertAlign"))
            name = mark.tag.removesuffix("vertAlign") + "val"
            mark.set(name, "superscript" if shift > 0 else "subscript")


def _half_points_up(run: Element) -> int:
    position = run.find("{*}rPr/{*}position")
    number = None if position is None else re.match(r"-?\d{1,4}", attribute(position, "val"))
    return int(number[0]) if number else 0


def _new_element(element: Element, name: str) -> Element:
    """A new element in the same namespace."""
    return element.makeelement(f"{element.tag.partition('}')[0]}}}{name}")


def read_odt(stream: BinaryIO, options: Options) -> Contents:
    with parsing_as("ODT"):
        archive = open_zip(stream)
        require_open_document(archive)
        names = markup_parts(archive)
        parts = {it: parse_xml(archive, it) for it in names if it in ("content.xml", "styles.xml")}
        for part in parts.values():
            _restyle_odt(part)
        text = _text_of(repacked(archive, names, parts), "odt")
        title = title_in(archive, "meta.xml")
    yield from _document(text, title, archive, "Pictures/")


def _restyle_odt(part: Element) -> None:
    for style in part.iter(f"{_STYLE}text-properties"):
        for name in ("font-weight", "font-style"):
            style.attrib.pop(_FO + name, None)
        if style.get(f"{_STYLE}text-position"):
            style.set(f"{_FO}font-weight", "bold" if odf_shift(style) > 0 else "normal")
            style.set(f"{_FO}font-style", "italic" if odf_shift(style) < 0 else "normal")
        if style.get(f"{_TEXT}display") == "none":
            style.set(f"{_STYLE}text-line-through-style", "solid")
    for element in [*part.iter(f"{_TEXT}ruby-text", f"{_TEXT}section")]:
        if element.tag.endswith("ruby-text") or element.get(f"{_TEXT}display") == "none":
            element.clear(keep_tail=True)


def read_rtf(stream: BinaryIO, options: Options) -> Contents:
    data = stream.read().removeprefix(b"\xef\xbb\xbf").lstrip()
    if not data:
        return
    if not data.startswith(rb"{\rtf"):
        raise Unreadable("it is not RTF; give it the suffix of what it is")
    with parsing_as("RTF"):
        text = _text_of(_RTF_CONTROL.sub(lambda it: _RTF_RESTYLED.get(it[1], it[0]), data), "rtf")
    yield Document(text)
