"""Plain text and source code."""

from typing import BinaryIO

from statecache.corpus.contents import Contents, Document, Options
from statecache.corpus.decoding import as_text


def read(stream: BinaryIO, options: Options) -> Contents:
    yield Document(as_text(stream.read(), options.encoding).read())
