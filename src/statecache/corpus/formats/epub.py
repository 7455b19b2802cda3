"""EPUB: one document, with its chapters in the order of the spine."""

import posixpath
from collections.abc import Iterator
from typing import BinaryIO
from urllib.parse import unquote
from zipfile import ZipFile

from statecache.corpus.contents import Contents, Document, Options, Problem, Unreadable, parsing_as
from statecache.corpus.decoding import markup_text
from statecache.corpus.formats.webpage import parse, visible_text
from statecache.corpus.unpack import Element, open_zip, parse_xml, read_part, require_parsable

_ENCRYPTION = "META-INF/encryption.xml"


def read_epub(stream: BinaryIO, options: Options) -> Contents:
    with parsing_as("EPUB"):
        archive = open_zip(stream)
        container = parse_xml(archive, "META-INF/container.xml")
        package_path = next(container.iterfind(".//{*}rootfile")).attrib["full-path"]
        package = parse_xml(archive, package_path)
        spine = dict.fromkeys(_spine(package, posixpath.dirname(package_path)))
        members = {member.filename: member for member in archive.infolist()}
        if _ENCRYPTION in members and not spine.keys().isdisjoint(_encrypted(archive)):
            raise Unreadable("it is locked by DRM; get an open copy")
        chapters = [members[path] for path in spine if path in members]
        require_parsable(chapters)
        texts = (_chapter_text(archive, chapter.filename, options) for chapter in chapters)
        text = "\n\n".join(filter(None, texts))

    missing = [path for path in spine if path not in members]
    yield from (Problem(f"it is damaged: {path} is missing; replace it") for path in missing)
    if text:
        title, author = (
            package.findtext("{*}metadata//{*}" + it, "") for it in ("title", "creator")
        )
        yield Document(text).with_metadata(title=title.strip(), author=author.strip())
    elif not missing:
        yield Problem("its chapters hold no text; if they are pictures, read them with OCR")


def _chapter_text(archive: ZipFile, name: str, options: Options) -> str:
    page = parse(markup_text(archive.read(name), options.encoding), xhtml=True)
    links = (it.attributes for it in page.css("link[rel=stylesheet]:not([media=print])"))
    paths = {_path(posixpath.dirname(name), it.get("href") or ""): None for it in links}
    sheets = (read_part(archive, path) for path in paths if path in archive.NameToInfo)
    return visible_text(page, b"".join(sheets).decode("utf-8-sig", "replace"))


def _path(folder: str, href: str) -> str:
    return posixpath.normpath(posixpath.join(folder, unquote(href)))


def _spine(package: Element, folder: str) -> Iterator[str]:
    """The paths of the chapters, without the table of contents."""
    items = {item.get("id"): item for item in package.iterfind("{*}manifest/{*}item")}
    for reference in package.iterfind("{*}spine/{*}itemref"):
        item = items.get(reference.get("idref"))
        if item is None or item.get("media-type", "").startswith("image/"):
            continue
        if "nav" not in item.get("properties", "").split():
            yield _path(folder, item.attrib["href"])


def _encrypted(archive: ZipFile) -> Iterator[str]:
    """Open books have such files too: their fonts."""
    references = parse_xml(archive, _ENCRYPTION).iterfind(".//{*}CipherReference")
    return (unquote(reference.get("URI", "")) for reference in references)
