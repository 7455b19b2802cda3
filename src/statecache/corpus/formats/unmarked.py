"""A name with no suffix is as likely a program as a README, so being binary is no fault."""

from contextlib import suppress
from typing import BinaryIO

from statecache.corpus.contents import Contents
from statecache.corpus.formats import text


def read(stream: BinaryIO, text_field: str) -> Contents:
    with suppress(text.NotText):
        yield from text.read(stream, text_field)
