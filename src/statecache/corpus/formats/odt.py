"""OpenDocument text."""

from typing import BinaryIO

from statecache.corpus.contents import Contents, Document, Options, Problem, naming_damage
from statecache.corpus.formats import office
from statecache.corpus.unpack import (
    Element,
    markup_parts,
    open_zip,
    parse_xml,
    repacked,
    require_open_document,
    title_in,
)

_ODF = "{urn:oasis:names:tc:opendocument:xmlns:%s:1.0}"
_FO, _STYLE, _TEXT = (_ODF % name for name in ("xsl-fo-compatible", "style", "text"))


def read(stream: BinaryIO, options: Options) -> Contents:
    with naming_damage("ODT"):
        archive = open_zip(stream)
        require_open_document(archive)
        names = markup_parts(archive)
        parts = {it: parse_xml(archive, it) for it in names if it in ("content.xml", "styles.xml")}
        for part in parts.values():
            _restyle(part)
        text = office.text_of(repacked(archive, names, parts), "odt")
        title = title_in(archive, "meta.xml")
    if text:
        yield Document(text).with_metadata(title=title)
    elif any(name.startswith("Pictures/") for name in archive.namelist()):
        yield Problem("it holds pictures but no text; read them with OCR")


def _restyle(part: Element) -> None:
    """As `office` explains."""
    for style in part.iter(f"{_STYLE}text-properties"):
        for name in ("font-weight", "font-style"):
            style.attrib.pop(_FO + name, None)
        if shift := style.get(f"{_STYLE}text-position"):  # "super 58%", or "-33% 58%"
            is_lowered = shift.startswith(("sub", "-"))
            is_raised = not (is_lowered or shift.startswith("0"))
            style.set(f"{_FO}font-weight", "bold" if is_raised else "normal")
            style.set(f"{_FO}font-style", "italic" if is_lowered else "normal")
        if style.get(f"{_TEXT}display") == "none":
            style.set(f"{_STYLE}text-line-through-style", "solid")
    for element in [*part.iter(f"{_TEXT}ruby-text", f"{_TEXT}section")]:
        if element.tag.endswith("ruby-text") or element.get(f"{_TEXT}display") == "none":
            element.clear(keep_tail=True)
