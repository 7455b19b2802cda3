"""Finding and reading a dataset's files, so that a malformed row is named by its line."""

import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from statecache.errors import InputError

Record = TypeVar("Record")
Fields = dict[str, Any]
Text = Annotated[str, msgspec.Meta(pattern=r"\S")]  # not blank


def find(data: Path, folder: str, *names: str) -> Path:
    """`data` if it is a file, else the first of `names` that lies in it or in its `folder`."""
    if not data.is_dir():
        return data
    for path in (place / name for place in (data / folder, data) for name in names):
        if path.exists():
            return path
    raise InputError(
        f"neither {data} nor {data / folder} holds {' or '.join(names)}: "
        "give --data the file itself"
    )


def read_lines(path: Path) -> Iterator[str]:
    """Gzipped or not."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as stream:
            encoding = json.detect_encoding(stream.peek(4)[:4])
            for number, line in enumerate(io.TextIOWrapper(stream, encoding, "surrogateescape"), 1):
                if not line.isascii() and line.encode(errors="replace").decode() != line:
                    raise InputError(f"{path}:{number} is not valid Unicode: save it as UTF-8")
                yield line.removeprefix("\ufeff")  # files joined by `cat` keep their marks
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {reason}; check --data") from error


def read_records(path: Path, parse: Callable[[Fields], Record]) -> Iterator[Record]:
    """Each object of a JSON Lines file or a JSON array, or a file's only one, through `parse`.

    `parse` refuses an object with a ValueError, as `msgspec.convert` does.
    """
    for line, value in _read_values(path):
        for number, fields in enumerate(value if isinstance(value, list) else [value], 1):
            try:
                yield parse(msgspec.convert(fields, Fields))
            except (ValueError, msgspec.ValidationError) as error:
                item = f", item {number}," if isinstance(value, list) else ""
                raise _malformed(f"{path}:{line}{item}", error) from error


def read_rows(path: Path, schema: type[Record]) -> Iterator[Record]:
    return read_records(path, lambda fields: msgspec.convert(fields, schema))


def write_texts(path: Path, texts: Iterable[str]) -> Path:
    """As JSON Lines, in which `encode` takes each row for a document."""
    with path.open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    return path


def _read_values(path: Path) -> Iterator[tuple[int, object]]:
    """Some official `.json` files have a value on every line, and some one value on many."""
    lines, may_continue = read_lines(path), ".jsonl" not in path.suffixes
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield number, _decode(line, lines if may_continue else None)
            except json.JSONDecodeError as error:
                raise _malformed(f"{path}:{number + error.lineno - 1}", error.msg) from error
            may_continue = False


def _decode(line: str, rest: Iterator[str] | None) -> object:
    try:
        return json.loads(line.rstrip())
    except json.JSONDecodeError:
        if rest is None:
            raise
        return json.loads(line + "".join(rest))


def _malformed(where: str, reason: object) -> InputError:
    return InputError(f"{where} is malformed ({reason}): fix it, or check --data".replace("`", ""))
