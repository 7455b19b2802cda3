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
    Document,
    Problem,
    Unreadable,
    require_within,
)

__all__ = ["KINDS_READ", "Contents", "Document", "Kind", "Problem", "kind_of", "read_file"]

KINDS_READ = "text, Markdown, source code, PDF, DOCX, HTML, EPUB, CSV, TSV, JSON or JSON Lines"


class Kind(NamedTuple):
    reader: str  # a module of `formats`, imported with its library when first needed
    prose: bool = True
    lines: bool = True  # whether line numbers in the text are those of the file
    max_bytes: int | None = MAX_TEXT_BYTES
    gzipped: bool = False


_PROSE = "txt text rst adoc asciidoc org tex wiki"
_CODE = """asm awk bash bat c cc cfg clj cmake conf cpp cs css cu cxx dart diff el erl ex exs f90
    fish go gradle graphql h hh hpp hs ini java jl js jsx kt lisp log lua m mjs mk ml nim nix patch
    php pl proto ps1 py pyi pyx r rb rs scala scss sh sql svelte swift tcl tf toml ts tsx v vim vue
    yaml yml zig zsh"""
_TEXT_KINDS = {
    **dict.fromkeys(_PROSE.split(), Kind("text")),
    **dict.fromkeys(_CODE.split(), Kind("text", prose=False)),
    **dict.fromkeys(("md", "markdown", "mdown", "mdx", "qmd", "rmd"), Kind("markdown")),
    **dict.fromkeys(("html", "htm", "xhtml"), Kind("webpage", lines=False)),
    **dict.fromkeys(("csv", "tsv"), Kind("table")),
    **dict.fromkeys(("jsonl", "ndjson"), Kind("json_lines", max_bytes=None)),
    "json": Kind("json_file"),
    "": Kind("unmarked"),
}
_KINDS = _TEXT_KINDS | {
    suffix: Kind(reader, lines=False, max_bytes=MAX_FILE_BYTES)
    for suffix, reader in (("pdf", "pdf"), ("docx", "word"), ("epub", "epub"))
}
_GZIPPED_KINDS = {
    suffix: kind._replace(gzipped=True, max_bytes=kind.max_bytes or MAX_FILE_BYTES)
    for suffix, kind in _TEXT_KINDS.items()
}


def kind_of(path: str) -> Kind | None:
    name = path.rpartition("/")[2].lower()
    if name.startswith("~$"):  # Word's mark that a document is open
        return None
    stem, _, suffix = name.removesuffix(".gz").rpartition(".")
    return (_GZIPPED_KINDS if name.endswith(".gz") else _KINDS).get(suffix if stem else "")


def read_file(path: Path, kind: Kind, text_field: str = "text") -> Contents:
    """The documents of a file, none of them blank, and its problems. May raise OSError."""
    read = import_module(f"statecache.corpus.formats.{kind.reader}").read
    try:
        with open(path, "rb", opener=_open_without_waiting) as file:
            for item in read(_checked(file, kind), text_field):
                if isinstance(item, Problem) or item.text.strip():
                    yield item
    except Unreadable as error:
        yield Problem(str(error))
    except UnicodeError as error:
        yield Problem(f"it is not valid text ({error}); save it as UTF-8")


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
