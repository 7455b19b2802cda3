"""Gzip, zip and the XML parts of office files, opened once they are known to fit the limits."""

import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, BinaryIO

from statecache.corpus.contents import (
    MAX_FILE_BYTES,
    MAX_TEXT_BYTES,
    Unreadable,
    parsing_as,
    require_within,
)

Element = Any  # lxml's, which has no types

BLOCK_BYTES = 1 << 20
# A parsed tag takes a hundred times its bytes. Real markup packs to a fifth or a fiftieth.
MAX_RATIO = 200
MAX_OVER_RATIO_BYTES = 5_000_000
OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # of Office's old formats, and of its new ones when locked
_PDF_STREAM = re.compile(rb"stream\r?\n(?=[\x08\x18\x28\x38\x48\x58\x68\x78])")
_PDF_PICTURE = re.compile(rb"/Subtype\s*/Image|/EmbeddedFile")
LOCKED = "it is locked with a password; save a copy without one"


class _Gzip(gzip.GzipFile):
    """Names damage wherever it is met, for the file may change between two passes."""

    def read(self, size: int | None = -1) -> bytes:
        with parsing_as("gzip"):
            return super().read(size)


def open_gzip(file: BinaryIO, limit: int) -> io.BufferedReader:
    """The size in gzip's trailer wraps at 4 GiB and covers one member, so a first pass counts."""
    unpacked = _Gzip(fileobj=file, mode="rb")
    while unpacked.read(BLOCK_BYTES):
        require_within(unpacked.tell(), limit, "unpacked, it is")
    unpacked.rewind()
    return io.BufferedReader(unpacked, BLOCK_BYTES)


def open_zip(file: BinaryIO) -> zipfile.ZipFile:
    """`zipfile` gives no more of a member than its declared size, so that can be trusted."""
    archive = zipfile.ZipFile(file)
    members = archive.infolist()
    if any(member.flag_bits & 1 for member in members):
        raise Unreadable(LOCKED)
    if {member.compress_type for member in members} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
        # These formats allow no others, and `zipfile` unpacks those without a bound.
        raise zipfile.BadZipFile("it is not compressed with deflate")
    require_within(sum(member.file_size for member in members), MAX_FILE_BYTES, "unpacked, it is")
    return archive


def require_parsable(markup: Iterable[zipfile.ZipInfo], limit: int = MAX_TEXT_BYTES) -> None:
    sizes = [(member.compress_size, member.file_size) for member in markup]
    require_within(sum(size for _, size in sizes), limit, "unpacked, its text is")
    over_ratio = (size for packed, size in sizes if size > MAX_RATIO * packed)
    _require_no_bomb(sum(over_ratio))


def require_small_streams(pdf: bytes) -> None:
    """PDFium unpacks a stream whole. This measures the deflated ones, but for pictures."""
    over_ratio = end = 0
    for start in (match.end() for match in _PDF_STREAM.finditer(pdf)):
        head = pdf[max(0, start - 2000) : start].rpartition(b"endobj")[2]
        if start < end or _PDF_PICTURE.search(head):
            continue
        inflater, size, end = zlib.decompressobj(), 0, start
        with suppress(zlib.error):
            while end < len(pdf) and not inflater.eof:
                size += len(inflater.decompress(pdf[end : (end := end + 4096)]))
                require_within(size, MAX_TEXT_BYTES, "unpacked, a part of it is")
                _require_no_bomb(over_ratio + size * (size > MAX_RATIO * (end - start)))
        end = min(end, len(pdf)) - len(inflater.unused_data)
        over_ratio += size * (size > MAX_RATIO * (end - start))


def _require_no_bomb(over_ratio_bytes: int) -> None:
    if over_ratio_bytes > MAX_OVER_RATIO_BYTES:
        raise Unreadable(
            f"unpacked, it is over the limit of {MAX_RATIO} times its size; "
            "save it again, or exclude it"
        )


def markup_parts(archive: zipfile.ZipFile, limit: int = MAX_TEXT_BYTES) -> list[str]:
    """The names of an office file's parts that are no pictures or other objects."""
    members = [it for it in archive.infolist() if it.filename.lower().endswith((".xml", ".rels"))]
    require_parsable(members, limit)
    return [member.filename for member in members]


def read_part(archive: zipfile.ZipFile, name: str) -> bytes:
    require_parsable([archive.getinfo(name)])
    return archive.read(name)


def parse_xml(archive: zipfile.ZipFile, name: str) -> Element:
    from lxml import etree

    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    return etree.fromstring(read_part(archive, name), parser)


def attribute(element: Element, name: str) -> str:
    """In whatever namespace: strict DOCX has others."""
    return next((value for key, value in element.items() if key.endswith(f"}}{name}")), "")


def odf_shift(properties: Element) -> int:
    """1 for a superscript, -1 for a subscript, from such as "super 58%" or "-33% 58%"."""
    position = attribute(properties, "text-position") or "0"
    return -1 if position.startswith(("sub", "-")) else int(not position.startswith("0"))


def title_in(archive: zipfile.ZipFile, name: str) -> str | None:
    return parse_xml(archive, name).findtext(".//{*}title") if name in archive.NameToInfo else None


def require_open_document(archive: zipfile.ZipFile) -> None:
    """OpenDocument encrypts part by part, and says so in its manifest."""
    name = "META-INF/manifest.xml"
    if name in archive.NameToInfo and b"encryption-data" in read_part(archive, name):
        raise Unreadable(LOCKED)


def repacked(archive: zipfile.ZipFile, kept: Iterable[str], edited: Mapping[str, Element]) -> bytes:
    """For a library to read. All other parts are emptied, so that no picture is ever unpacked."""
    from lxml import etree

    names = {*kept, "mimetype"}
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as copy:
        for name in archive.NameToInfo:
            if name in edited:
                copy.writestr(name, etree.tostring(edited[name], encoding="utf-8"))
            else:
                copy.writestr(name, read_part(archive, name) if name in names else b"")
    return stream.getvalue()
