"""JSON Lines, a row at a time, so that a file of any size takes little memory."""

import io
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

MAX_ROW_CHARS = 16_000_000


class Row(NamedTuple):
    line: int
    fields: dict[str, Any]
    problem: str | None = None


def read_rows(stream: io.BufferedReader, required: str) -> Iterator[Row]:
    """Each row that is not blank. A sound one is an object with a string under `required`."""
    encoding = json.detect_encoding(stream.peek(4)[:4])
    lines = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    for number, line in enumerate(iter(lambda: lines.readline(MAX_ROW_CHARS), ""), 1):
        if len(line) == MAX_ROW_CHARS and not line.endswith("\n"):
            while (rest := lines.readline(MAX_ROW_CHARS)) and not rest.endswith("\n"):
                pass
            yield Row(number, {}, f"the row is over {MAX_ROW_CHARS:,} characters; split it")
        elif not line.isspace():
            yield _parse(number, line, required)


def _parse(number: int, line: str, required: str) -> Row:
    try:
        # Python and pandas write NaN for a missing value; files joined by `cat` keep their marks.
        fields = json.loads(line.removeprefix("\ufeff"), parse_constant=lambda _: None)
        json.dumps(fields, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError:
        return Row(number, {}, "the row is not valid Unicode; save the file as UTF-8")
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        return Row(number, {}, f"the row is not valid JSON ({reason}); put one object on each line")
    if not isinstance(fields, dict):
        return Row(number, {}, f'the row is not an object; write {{"{required}": "..."}}')
    if not isinstance(fields.get(required), str):
        return Row(number, fields, f'the row has no "{required}" string; add one')
    return Row(number, fields)
