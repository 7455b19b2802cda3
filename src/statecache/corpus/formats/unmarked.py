"""A name with no suffix is as likely a program as a README, so being binary is no fault."""

from contextlib import suppress
from typing import BinaryIO

from statecache.corpus.contents import Contents, Options
from statecache.corpus.decoding import NotText
from statecache.corpus.formats import text


def read(stream: BinaryIO, options: Options) -> Contents:
    with suppress(NotText):
        yield from text.read(stream, options)
