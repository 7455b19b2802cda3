"""Plain text and source code, and the one place where an encoding is found."""

import io
from typing import BinaryIO

import chardet

from statecache.corpus.contents import Contents, Document, Unreadable


class NotText(Unreadable):
    pass


def as_text(data: bytes) -> io.TextIOWrapper:
    """Whatever its encoding and line ends were."""
    encoding = chardet.detect(data, max_bytes=len(data) + 1, prefer_superset=True)["encoding"]
    if encoding is None:
        raise NotText("it is not text (binary, or thick with control codes); convert or move it")
    return io.TextIOWrapper(io.BytesIO(data), encoding)


def read(stream: BinaryIO, text_field: str) -> Contents:
    yield Document(as_text(stream.read()).read())
