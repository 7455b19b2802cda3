"""DOCX. anydoc reads the body; headers, footers and embedded parts are moved into it first."""

import posixpath
import re
from collections.abc import Iterator
from itertools import groupby
from typing import BinaryIO
from zipfile import ZipFile

from lxml import etree

from statecache.corpus.contents import (
    Contents,
    Document,
    Options,
    Problem,
    Unreadable,
    naming_damage,
)
from statecache.corpus.formats import office
from statecache.corpus.readers import kind_of, read_enclosed
from statecache.corpus.unpack import (
    OLE_SIGNATURE,
    Element,
    markup_parts,
    open_zip,
    parse_xml,
    read_part,
    repacked,
    title_in,
)

MAX_SCRIPT_CHARS = 12
_OFF = ("0", "false", "off")
_UNSEEN = ("vanish", "strike", "dstrike")
# Most of what Word writes, and it would count towards anydoc's limit on elements.
_LOOKS = (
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


def read(stream: BinaryIO, options: Options) -> Contents:
    if stream.read(len(OLE_SIGNATURE)) == OLE_SIGNATURE:
        raise Unreadable("it is locked with a password, or is an old .doc; save it as plain DOCX")
    with naming_damage("DOCX"):
        archive = open_zip(stream)
        names = markup_parts(archive)
        [main] = _related(archive, "", "officeDocument").values()
        parts = {
            name: parse_xml(archive, name)
            for name in names
            if name == main or name.endswith(("styles.xml", "notes.xml"))
        }
        body = parts[main].find("{*}body")
        body[:0] = _margins(archive, main, "header")
        body.extend(_margins(archive, main, "footer"))
        yield from _embed(archive, main, body, options)
        for part in parts.values():
            _restyle(part)
        text = office.text_of(repacked(archive, names, parts), "docx")
        title = title_in(archive, "docProps/core.xml")
    if text:
        yield Document(text).with_metadata(title=title)
    elif any(name.startswith("word/media/") for name in archive.namelist()):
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


def _margins(archive: ZipFile, main: str, relation: str) -> list[Element]:
    names = sorted({*_related(archive, main, relation).values()} & archive.NameToInfo.keys())
    parts = (parse_xml(archive, name) for name in names)
    distinct = {"".join(part.itertext()): part for part in parts}  # sections often share theirs
    return [block for part in distinct.values() for block in part]


def _embed(archive: ZipFile, main: str, body: Element, options: Options) -> Iterator[Problem]:
    """Programs that write reports put in HTML, RTF or DOCX whole, for Word to convert."""
    targets = _related(archive, main, "aFChunk")
    for chunk in [*body.iter("{*}altChunk")]:
        name = targets.pop(_attribute(chunk, "id"), None)
        if name and not kind_of(name):
            yield Problem(f"its part {name} is of a kind that is not read; save it anew in Word")
        for item in read_enclosed(name, read_part(archive, name), options) if name else ():
            if isinstance(item, Problem):
                yield Problem(f"its part {name}: {item.reason}")
                continue
            for text in item.text.split("\n\n"):
                chunk.addprevious(paragraph := _beside(chunk, "p"))
                paragraph.append(run := _beside(chunk, "r"))
                for line in text.splitlines():
                    run.extend([words := _beside(chunk, "t"), _beside(chunk, "br")])
                    words.text = "".join(c if c >= " " else " " for c in line)


def _restyle(part: Element) -> None:
    """As `office` explains."""
    etree.strip_elements(part, *(f"{{*}}{tag}" for tag in _LOOKS.split()))
    shifted = (run for it in part.iter("{*}position") for run in it.iterancestors("{*}r"))
    for paragraph in {run.getparent() for run in shifted}:
        _mark_scripts(paragraph)
    for style in part.iter("{*}rPr"):
        values = {it.tag.rpartition("}")[2]: _attribute(it, "val") for it in style.iter("{*}*")}
        for old in [*style.iterchildren("{*}b", "{*}i", *(f"{{*}}{tag}" for tag in _UNSEEN))]:
            style.remove(old)
        new = {}
        if shift := values.get("vertAlign"):
            new = {"b": shift == "superscript", "i": shift == "subscript"}
        if unseen := [values[tag] not in _OFF for tag in _UNSEEN if tag in values]:
            new["strike"] = any(unseen)
        for tag, is_on in new.items():
            style.append(flag := _beside(style, tag))
            flag.set(flag.tag.removesuffix(tag) + "val", str(int(is_on)))
    for symbol in [*part.iter("{*}sym")]:  # left out, it would turn 5 µm into 5 m
        symbol.getparent().replace(symbol, text := _beside(symbol, "t"))
        code = max(32, int(_attribute(symbol, "char") or "0", 16))
        is_symbol = _attribute(symbol, "font") == "Symbol"
        text.text = _SYMBOLS.get(code, chr(code)) if is_symbol else chr(code)
    for fonts in part.iter("{*}rFonts"):
        if _attribute(fonts, "ascii") == "Symbol":
            for text in fonts.getparent().itersiblings("{*}t"):
                text.text = (text.text or "").translate(_SYMBOLS)
    for ruby in [*part.iter("{*}ruby")]:  # its base stays, in the run around it
        ruby.getparent().replace(ruby, base := _beside(ruby, "t"))
        base.text = "".join(it.text or "" for it in ruby.iterfind("{*}rubyBase//{*}t"))


def _mark_scripts(paragraph: Element) -> None:
    """LibreOffice and converters raise a power by its position. Longer text is only aligned so."""
    for shift, group in groupby(paragraph.iterchildren("{*}r"), _half_points_up):
        runs = [*group]
        length = sum(len(it.text or "") for run in runs for it in run.iter("{*}t"))
        for run in runs if abs(shift) > 1 and length <= MAX_SCRIPT_CHARS else ():
            run.find("{*}rPr").append(mark := _beside(run, "vertAlign"))
            name = mark.tag.removesuffix("vertAlign") + "val"
            mark.set(name, "superscript" if shift > 0 else "subscript")


def _half_points_up(run: Element) -> int:
    position = run.find("{*}rPr/{*}position")
    number = None if position is None else re.match(r"-?\d{1,4}", _attribute(position, "val"))
    return int(number[0]) if number else 0


def _attribute(element: Element, name: str) -> str:
    """Strict DOCX has other namespaces."""
    return next((value for key, value in element.items() if key.endswith(f"}}{name}")), "")


def _beside(element: Element, name: str) -> Element:
    """A new element in the same namespace."""
    return element.makeelement(f"{element.tag.partition('}')[0]}}}{name}")
