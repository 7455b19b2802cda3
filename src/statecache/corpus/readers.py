"""Which files are read, and by which reader."""

import os
import re
import stat
from io import BufferedReader, BytesIO
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from statecache.corpus.contents import (
    MAX_FILE_BYTES,
    MAX_TEXT_BYTES,
    Contents,
    Markup,
    Options,
    Problem,
    Undecodable,
    Unreadable,
    require_within,
)

MAX_NESTING = 10  # a message forwarded in a message, and so on


class Kind(NamedTuple):
    reader: str  # `module:function` in `formats`, imported with its library when first needed
    markup: Markup = "plain"
    lines: bool = True  # whether line numbers in the text are those of the file
    max_bytes: int | None = MAX_TEXT_BYTES
    binary: bool = False
    gzipped: bool = False


def _binary(reader: str, markup: Markup) -> Kind:
    return Kind(reader, markup, lines=False, max_bytes=MAX_FILE_BYTES, binary=True)


_PROSE = "txt text rst adoc asciidoc org tex wiki debian"  # as in README.Debian
_CODE = """asm awk bash bat c cc cfg clj cmake conf cpp cs css cu cxx dart diff el erl ex exs f90
    fish go gradle graphql h hh hpp hs ini java jl js jsx kt lisp lua m mjs mk ml nim nix patch
    perl php pl pm proto ps1 py pyi pyx r rb rs scala scss sh sql svelte swift tcl tf toml ts tsx v
    vim vue yaml yml zig zsh"""
# What people call a kind, its suffixes, and how it is read.
_KINDS = (
    ("text", _PROSE, Kind("text:read_text")),
    ("Markdown", "md markdown mdown mdx qmd rmd", Kind("text:read_markdown", "markdown")),
    ("source code", _CODE, Kind("text:read_text", "code")),
    ("logs", "log", Kind("text:read_log", "code")),
    ("PDF", "pdf", _binary("pdf:read_pdf", "plain")),
    ("DOCX", "docx docm dotx", _binary("office:read_docx", "markdown")),
    ("ODT", "odt", _binary("office:read_odt", "markdown")),
    ("RTF", "rtf", Kind("office:read_rtf", "markdown", lines=False)),
    ("PPTX", "pptx pptm", _binary("slides:read_pptx", "markdown")),
    ("HTML", "html htm xhtml", Kind("webpage:read_html", "markdown", lines=False)),
    ("EPUB", "epub", _binary("epub:read_epub", "markdown")),
    ("XML", "xml", Kind("xml_file:read_xml", "code")),
    ("notebooks", "ipynb", Kind("notebook:read_notebook", "markdown")),
    ("mail", "eml mht mhtml", Kind("mail:read_message", lines=False)),
    ("mailboxes", "mbox mbx", Kind("mail:read_mailbox", max_bytes=None)),
    ("spreadsheets", "xlsx xlsm xls ods", _binary("spreadsheet:read_spreadsheet", "plain")),
    ("CSV, TSV", "csv tsv", Kind("table:read_csv")),
    ("JSON", "json", Kind("json_file:read_json")),
    ("JSON Lines", "jsonl ndjson", Kind("json_file:read_json_lines", max_bytes=None)),
)
_BY_SUFFIX = {suffix: kind for _, suffixes, kind in _KINDS for suffix in suffixes.split()}
_BY_SUFFIX[""] = Kind("text:read_suffixless", max_bytes=None)  # it may be a mailbox
_BY_GZIPPED_SUFFIX = {
    suffix: kind._replace(gzipped=True, max_bytes=kind.max_bytes or MAX_FILE_BYTES)
    for suffix, kind in _BY_SUFFIX.items()
    if not kind.binary
}
# As Debian ships its manuals. A PDF is read whole, so it gets the lower limit of a text.
_BY_GZIPPED_SUFFIX["pdf"] = _BY_SUFFIX["pdf"]._replace(gzipped=True, max_bytes=MAX_TEXT_BYTES)
KINDS_READ = f"{', '.join(name for name, *_ in _KINDS[:-1])} or {_KINDS[-1][0]}"
SUFFIXES = " ".join(_BY_SUFFIX)
# Maildir names a message by the time and the host, and then adds its flags.
_MAILDIR = re.compile(r"(?:^|/)(?:(?:cur|new)/\d{9,}\.[^/]+\.[^/]+|\d{9,}\.[^/]*[:;!]2,[A-Za-z]*)$")
# Office's mark that a document is open, and a mail server's records in a Maildir.
_NO_DOCUMENT = re.compile(r"~\$|dovecot(?:-uid|-keywords|(?:\.list)?\.index|\.mailbox\.log)")


def kind_of(path: str) -> Kind | None:
    name = path.rpartition("/")[2].lower()
    if _NO_DOCUMENT.match(name):
        return None
    if _MAILDIR.search(path):
        return _BY_SUFFIX["eml"]
    stem, _, suffix = name.removesuffix(".gz").rpartition(".")
    return (_BY_GZIPPED_SUFFIX if name.endswith(".gz") else _BY_SUFFIX).get(suffix if stem else "")


def read_file(
    path: Path, kind: Kind, text_field: str = "text", encoding: str | None = None
) -> Contents:
    """The documents of a file, none of them blank, and its problems. May raise OSError.

    `encoding` is the name of a Python codec, for text that is not Unicode.
    """
    with open(path, "rb", opener=_open_without_waiting) as file:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode):
            yield from _read(file, status.st_size, kind, Options(text_field, encoding))
        else:
            yield Problem("it is a pipe or a device; save what it gives to a file")


def read_nested(name: str, data: bytes, options: Options) -> Contents:
    """The same for a file within a file. One of a kind that is not read gives nothing."""
    if options.depth >= MAX_NESTING:
        yield Problem(f"files are nested over the limit of {MAX_NESTING} deep; save it apart")
    elif kind := kind_of(name):
        inner = options._replace(depth=options.depth + 1)
        yield from _read(BufferedReader(BytesIO(data)), len(data), kind, inner)


def _open_without_waiting(path: str, flags: int) -> int:
    """A file may have become a FIFO since it was listed."""
    return os.open(path, flags | os.O_NONBLOCK)


def _read(file: BufferedReader, size: int, kind: Kind, options: Options) -> Contents:
    read = resolve_name(f"statecache.corpus.formats.{kind.reader}")
    try:
        for item in read(_checked(file, size, kind), options):
            if isinstance(item, Problem) or item.text.strip():
                yield item
    except Unreadable as error:
        yield Problem(str(error), is_refusal=not isinstance(error, Undecodable))
    except UnicodeError as error:
        yield Problem(f"it is not valid text ({error}); save it as UTF-8, or give --encoding")


def _checked(file: BufferedReader, size: int, kind: Kind) -> BufferedReader:
    if kind.max_bytes is None:
        return file
    require_within(size, kind.max_bytes, "it is")
    if not kind.gzipped:
        return file

    from statecache.corpus.unpack import open_gzip

    return open_gzip(file, kind.max_bytes)
