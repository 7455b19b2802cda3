"""JSON Lines: each row is a document, and its other fields are metadata."""

import json
from io import BufferedReader

from statecache.corpus.contents import Contents, Document, Options, Problem
from statecache.corpus.rows import Row, field_named, read_rows
from statecache.files import digest

FIELDS_NAMED = 8


def read(stream: BufferedReader, options: Options) -> Contents:
    rows = read_rows(stream, options.text_field, options.encoding)
    return (row_document(row, options.text_field) for row in rows)


def row_document(row: Row, text_field: str) -> Document | Problem:
    line, fields, problem = row
    if problem:
        return Problem(f"line {line}: {problem}{other_fields(row)}")
    text = fields.pop(text_field).replace("\r\n", "\n").replace("\r", "\n")
    identity = fields.get(field_named(fields, "id"))
    key = digest(text if identity is None else identity)
    return Document(text, key, line, json.dumps(fields) if fields else None)


def other_fields(row: Row) -> str:
    names = [name[:40] for name, value in row.fields.items() if isinstance(value, str)]
    return f", or choose among {', '.join(names[:FIELDS_NAMED])} with --text-field" if names else ""
