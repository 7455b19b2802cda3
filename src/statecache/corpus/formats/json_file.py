"""JSON: objects with the text field are rows, and a file of other things is plain text."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from statecache.corpus.contents import Contents, Document, Options, Unreadable
from statecache.corpus.decoding import as_text
from statecache.corpus.formats import json_lines
from statecache.corpus.rows import field_named, parse_row

_BETWEEN_VALUES = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()

Span = tuple[int, int]


def read(stream: BinaryIO, options: Options) -> Contents:
    text_field = options.text_field
    text = as_text(stream.read(), options.encoding).read()
    start = len(text) - len(text.lstrip())
    if start == len(text):
        return
    try:
        value, end = _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"it is not valid JSON ({error}); mend or exclude it") from error

    if text[end:].strip():  # pandas, Spark and mongoexport give JSON Lines this suffix
        yield from json_lines.read(io.BufferedReader(io.BytesIO(text.encode())), options)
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
        yield json_lines.row_document(parse_row(line, text[start:end], text_field), text_field)
