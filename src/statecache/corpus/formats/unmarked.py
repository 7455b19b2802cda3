"""A name with no suffix is as likely a program as a README, so being binary is no fault."""

import re
from contextlib import suppress
from io import BufferedReader

from statecache.corpus.contents import MAX_TEXT_BYTES, Contents, Options, require_within
from statecache.corpus.decoding import NotText
from statecache.corpus.formats import mbox, text

_MAILBOX = re.compile(mbox.SEPARATOR.pattern + rb"[\w-]+:")


def read(stream: BufferedReader, options: Options) -> Contents:
    if _MAILBOX.match(stream.peek(1000)):  # Thunderbird and mutt give theirs no suffix
        yield from mbox.read(stream, options)
        return
    require_within(stream.seek(0, 2), MAX_TEXT_BYTES, "it is")
    stream.seek(0)
    with suppress(NotText):
        yield from text.read(stream, options)
