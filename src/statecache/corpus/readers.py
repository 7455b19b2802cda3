"""Which files are read, and by which reader."""

import os
import stat
from importlib import import_module
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

from statecache.corpus.contents import (
    MAX_FILE_BYTES,
    MAX_TEXT_BYTES,
    Contents,
    Markup,
    Options,
    Problem,
    Unreadable,
    require_within,
)


class Kind(NamedTuple):
    reader: str  # a module of `formats`, imported with its library when first needed
    markup: Markup = "plain"
    lines: bool = True  # whether line numbers in the text are those of the file
    max_bytes: int | None = MAX_TEXT_BYTES
    binary: bool = False
    gzipped: bool = False


def _binary(reader: str, markup: Markup) -> Kind:
    return Kind(reader, markup, lines=False, max_bytes=MAX_FILE_BYTES, binary=True)


_PROSE = "txt text rst adoc asciidoc org tex wiki"
_CODE = """asm awk bash bat c cc cfg clj cmake conf cpp cs css cu cxx dart diff el erl ex exs f90
    fish go gradle graphql h hh hpp hs ini java jl js jsx kt lisp log lua m mjs mk ml nim nix patch
    php pl proto ps1 py pyi pyx r rb rs scala scss sh sql svelte swift tcl tf toml ts tsx v vim vue
    yaml yml zig zsh"""
# What people call a kind, its suffixes, and how it is read.
_KINDS = (
    ("text", _PROSE, Kind("text")),
    ("Markdown", "md markdown mdown mdx qmd rmd", Kind("markdown", "markdown")),
    ("source code", _CODE, Kind("text", "code")),
    ("PDF", "pdf", _binary("pdf", "plain")),
    ("DOCX", "docx", _binary("word", "markdown")),
    ("HTML", "html htm xhtml", Kind("webpage", "markdown", lines=False)),
    ("EPUB", "epub", _binary("epub", "markdown")),
    ("CSV, TSV", "csv tsv", Kind("table")),
    ("JSON", "json", Kind("json_file")),
    ("JSON Lines", "jsonl ndjson", Kind("json_lines", max_bytes=None)),
)
_BY_SUFFIX = {suffix: kind for _, suffixes, kind in _KINDS for suffix in suffixes.split()}
_BY_SUFFIX[""] = Kind("unmarked")
_BY_GZIPPED_SUFFIX = {
    suffix: kind._replace(gzipped=True, max_bytes=kind.max_bytes or MAX_FILE_BYTES)
    for suffix, kind in _BY_SUFFIX.items()
    if not kind.binary
}
KINDS_READ = f"{', '.join(name for name, *_ in _KINDS[:-1])} or {_KINDS[-1][0]}"
SUFFIXES = " ".join(_BY_SUFFIX)


def kind_of(path: str) -> Kind | None:
    name = path.rpartition("/")[2].lower()
    if name.startswith("~$"):  # Word's mark that a document is open
        return None
    stem, _, suffix = name.removesuffix(".gz").rpartition(".")
    return (_BY_GZIPPED_SUFFIX if name.endswith(".gz") else _BY_SUFFIX).get(suffix if stem else "")


def read_file(
    path: Path, kind: Kind, text_field: str = "text", encoding: str | None = None
) -> Contents:
    """The documents of a file, none of them blank, and its problems. May raise OSError.

    `encoding` is the name of a Python codec, for text that is not Unicode.
    """
    read = import_module(f"statecache.corpus.formats.{kind.reader}").read
    try:
        with open(path, "rb", opener=_open_without_waiting) as file:
            for item in read(_checked(file, kind), Options(text_field, encoding)):
                if isinstance(item, Problem) or item.text.strip():
                    yield item
    except Unreadable as error:
        yield Problem(str(error))
    except UnicodeError as error:
        yield Problem(f"it is not valid text ({error}); save it as UTF-8, or give --encoding")


def _open_without_waiting(path: str, flags: int) -> int:
    """A file may have become a FIFO since it was listed."""
    return os.open(path, flags | os.O_NONBLOCK)


def _checked(file: BufferedReader, kind: Kind) -> BufferedReader:
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode):
        raise Unreadable("it is a pipe or a device; save what it gives to a file")
    if kind.max_bytes is None:
        return file
    require_within(status.st_size, kind.max_bytes, "it is")
    if not kind.gzipped:
        return file

    from statecache.corpus.unpack import open_gzip

    return open_gzip(file, kind.max_bytes)
