"""JSON Lines, a row at a time, so that a file of any size takes little memory."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from statecache.corpus.contents import MAX_ROW_CHARS

ROW_TOO_LONG = f"the row is over {MAX_ROW_CHARS:,} characters; split it"
_UNDECODED = re.compile("[\udc80-\udcff]")


class Row(NamedTuple):
    line: int
    fields: dict[str, Any]
    problem: str | None = None


def read_rows(
    stream: io.BufferedReader, required: str, encoding: str | None = None
) -> Iterator[Row]:
    """Each row that is not blank. A valid one is an object with a string under `required`."""
    unicode = json.detect_encoding(stream.peek(4)[:4])
    lines = io.TextIOWrapper(stream, unicode, errors="surrogateescape")
    for number, line in enumerate(iter(lambda: lines.readline(MAX_ROW_CHARS), ""), 1):
        if len(line) == MAX_ROW_CHARS and not line.endswith("\n"):
            while (rest := lines.readline(MAX_ROW_CHARS)) and not rest.endswith("\n"):
                pass
            yield Row(number, {}, ROW_TOO_LONG)
        elif not line.isspace():
            if encoding and _UNDECODED.search(line):
                line = line.encode(errors="surrogateescape").decode(encoding, "surrogateescape")
            yield parse_row(number, line, required)


def field_named(fields: dict[str, Any], name: str) -> str:
    """`name` as this row spells it: spreadsheets change the case of names, and pad them."""
    if name in fields:
        return name
    return next((key for key in fields if key.strip().lower() == name.lower()), name)


def parse_row(number: int, line: str, required: str) -> Row:
    if len(line) > MAX_ROW_CHARS:
        return Row(number, {}, ROW_TOO_LONG)
    try:
        # Python and pandas write NaN for a missing value; files joined by `cat` keep their marks.
        fields = json.loads(line.removeprefix("\ufeff"), parse_constant=lambda _: None)
        json.dumps(fields, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError:
        return Row(number, {}, "the row is not valid Unicode; save it as UTF-8, or give --encoding")
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        remedy = f'put one object on each line, such as {{"{required}": "..."}}'
        return Row(number, {}, f"the row is not valid JSON ({reason}); {remedy}")
    if not isinstance(fields, dict):
        return Row(number, {}, f'the row is not an object; write {{"{required}": "..."}}')
    if (spelled := field_named(fields, required)) != required:
        fields[required] = fields.pop(spelled)
    if not isinstance(fields.get(required), str):
        return Row(number, fields, f'the row has no "{required}" string; add one')
    return Row(number, fields)
