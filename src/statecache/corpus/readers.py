"""Which files are read, and how each kind becomes documents."""

import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from statecache.corpus.rows import read_rows
from statecache.files import digest

MAX_TEXT_BYTES = 64_000_000
KINDS_READ = "text, Markdown, source code or JSON Lines"


class Document(NamedTuple):
    text: str
    key: str = ""  # tells the documents of one file apart, from one run to the next
    row: int | None = None  # the line that holds all of it; None if it is the whole file
    metadata: str | None = None  # a JSON object
    paged: bool = False  # if so, `text` is its pages joined by form feeds


class Problem(NamedTuple):
    """A file or a row that could not be read."""

    reason: str


Contents = Iterator[Document | Problem]


class Kind(NamedTuple):
    read: Callable[[Path, str], Contents]
    prose: bool
    lines: bool = True  # whether line numbers in the text are those of the file


def read_text(path: Path, text_field: str) -> Contents:
    import chardet

    if path.stat().st_size > MAX_TEXT_BYTES:
        yield Problem(f"it is over the limit of {MAX_TEXT_BYTES // 10**6} MB; split it")
        return
    data = path.read_bytes()
    encoding = chardet.detect(data, max_bytes=len(data) + 1, prefer_superset=True)["encoding"]
    if encoding is None:
        yield Problem("it is not text (binary, or thick with control codes); convert or move it")
    elif (text := io.TextIOWrapper(io.BytesIO(data), encoding).read()).strip():
        yield Document(text)


def read_if_text(path: Path, text_field: str) -> Contents:
    """A name with no suffix is as likely a program as a README, so being binary is no fault."""
    return (item for item in read_text(path, text_field) if isinstance(item, Document))


def read_json_lines(path: Path, text_field: str) -> Contents:
    with path.open("rb") as stream:
        for line, fields, problem in read_rows(stream, text_field):
            if problem:
                yield Problem(f"line {line}: {problem}")
            elif (text := fields.pop(text_field).replace("\r\n", "\n")).strip():
                key = digest(fields["id"] if fields.get("id") is not None else text)
                yield Document(text, key, line, json.dumps(fields) if fields else None)


def read_file(path: Path, kind: Kind, text_field: str = "text") -> Contents:
    """The documents of a file, none of them blank. May raise OSError."""
    try:
        yield from kind.read(path, text_field)
    except UnicodeDecodeError as error:
        yield Problem(f"it is not valid {error.encoding} ({error.reason}); save it as UTF-8")


_PROSE = "txt text md markdown mdown mdx qmd rmd rst adoc asciidoc org tex wiki"
_CODE = """asm awk bash bat c cc cfg clj cmake conf cpp cs css cu cxx dart diff el erl ex exs f90
    fish go gradle graphql h hh hpp hs ini java jl js jsx kt lisp log lua m mjs mk ml nim nix patch
    php pl proto ps1 py pyi pyx r rb rs scala scss sh sql svelte swift tcl tf toml ts tsx v vim vue
    yaml yml zig zsh"""
KIND_BY_SUFFIX = {
    **dict.fromkeys(_PROSE.split(), Kind(read_text, prose=True)),
    **dict.fromkeys(_CODE.split(), Kind(read_text, prose=False)),
    **dict.fromkeys(("jsonl", "ndjson"), Kind(read_json_lines, prose=True)),
    "": Kind(read_if_text, prose=True),
}


def kind_of(path: str) -> Kind | None:
    stem, _, suffix = path.rpartition("/")[2].lower().rpartition(".")
    return KIND_BY_SUFFIX.get(suffix if stem else "")
