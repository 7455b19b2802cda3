"""JSON and JSON Lines: an object with the text field is a row, and its other fields metadata."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from io import BufferedReader
from typing import Any, BinaryIO

from statecache.corpus.contents import Contents, Document, Options, Problem, Unreadable
from statecache.corpus.decoding import as_text
from statecache.corpus.rows import Row, field_named, parse_row, read_rows
from statecache.files import digest

FIELDS_NAMED = 8

_BETWEEN_VALUES = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()

Span = tuple[int, int]


def read_json_lines(stream: BufferedReader, options: Options) -> Contents:
    rows = read_rows(stream, options.text_field, options.encoding)
    return (_row_document(row, options.text_field) for row in rows)


def _row_document(row: Row, text_field: str) -> Document | Problem:
    line, fields, problem = row
    if problem:
        return Problem(f"line {line}: {problem}{_other_fields(row)}")
    text = fields.pop(text_field).replace("\r\n", "\n").replace("\r", "\n")
    identity = fields.get(field_named(fields, "id"))
    key = digest(text if identity is None else identity)
    return Document(text, key, line, json.dumps(fields) if fields else None)


def _other_fields(row: Row) -> str:
    names = [name[:40] for name, value in row.fields.items() if isinstance(value, str)]
    return f", or choose among {', '.join(names[:FIELDS_NAMED])} with --text-field" if names else ""


def read_json(stream: BinaryIO, options: Options) -> Contents:
    """A file that holds no rows is plain text."""
    text_field = options.text_field
    text = as_text(stream.read(), options.encoding).read()
    start = len(text) - len(text.lstrip())
    if start == len(text):
        return
    try:
        value, end = _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"it is not valid JSON ({error}); fix or exclude it") from error

    if text[end:].strip():  # pandas, Spark and mongoexport give JSON Lines this suffix
        yield from read_json_lines(io.BufferedReader(io.BytesIO(text.encode())), options)
    elif _is_row(value, text_field):
        yield from _rows(text, [(start, end)], text_field)
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        yield from _rows(text, (span for span, _ in _parts(text, start)), text_field)
    elif isinstance(value, dict) and any(_holds_rows(v, text_field) for v in value.values()):
        if rest := {name: it for name, it in value.items() if not _holds_rows(it, text_field)}:
            members = json.dumps(rest, ensure_ascii=False).encode(errors="replace").decode()
            yield Document(members, row=text.count("\n", 0, start) + 1)
        del value, rest  # or it would be in memory twice
        lists = [at for (at, _), part in _parts(text, start) if _holds_rows(part, text_field)]
        yield from _rows(text, (span for at in lists for span, _ in _parts(text, at)), text_field)
    else:
        yield Document(text)


def _is_row(value: Any, text_field: str) -> bool:
    return isinstance(value, dict) and isinstance(value.get(field_named(value, text_field)), str)


def _holds_rows(value: Any, text_field: str) -> bool:
    return isinstance(value, list) and any(_is_row(item, text_field) for item in value)


def _parts(text: str, start: int) -> Iterator[tuple[Span, Any]]:
    """The items, or the keys and values, of the valid list or object that begins at `start`."""
    end = start + 1
    while (gap := _BETWEEN_VALUES.match(text, end)) and text[gap.end()] not in "]}":
        value, end = _DECODER.raw_decode(text, gap.end())
        yield (gap.end(), end), value


def _rows(text: str, spans: Iterable[Span], text_field: str) -> Contents:
    line, counted_to = 1, 0
    for start, end in spans:
        line, counted_to = line + text.count("\n", counted_to, start), start
        yield _row_document(parse_row(line, text[start:end], text_field), text_field)
