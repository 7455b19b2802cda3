"""A mailbox, read a message at a time. `mailbox.mbox` needs a path, and knows no line numbers."""

import re
from collections.abc import Iterator
from typing import BinaryIO

from statecache.corpus.contents import MAX_TEXT_BYTES, Contents, Options, Problem, Unreadable
from statecache.corpus.formats import mail

# Some programs leave "From " unquoted in a message's text, so a time stamp must be there too.
_STAMP = rb"\w{3},? +(?:\w{3} +\d\d?|\d\d? \w{3} \d{4}) +\d\d?:\d\d"
SEPARATOR = re.compile(rb"(?:\xef\xbb\xbf)?From (?:\S*+ .{0,60}%s.{0,40}|-? ?\r?)\n" % _STAMP)
_QUOTED = re.compile(rb">+From ")
_BLOCK_BYTES = 1 << 20


def read(stream: BinaryIO, options: Options) -> Contents:
    for number, (line, data) in enumerate(_messages(stream), 1):
        try:
            if len(data) > MAX_TEXT_BYTES:
                raise Unreadable(f"it is over the limit of {MAX_TEXT_BYTES // 10**6} MB; move it")
            for item in mail.contents(bytes(data), options):
                if isinstance(item, Problem):
                    yield Problem(f"message {number}: {item.reason}")
                else:
                    yield item.with_metadata(message=number)._replace(row=line)
        except Unreadable as error:
            yield Problem(f"message {number}: {error}")


def _messages(stream: BinaryIO) -> Iterator[tuple[int, bytearray]]:
    """Each with its first line. One that is too long is cut short just past the limit."""
    first, line, message = 1, 1, bytearray()
    while piece := stream.readline(_BLOCK_BYTES):
        if SEPARATOR.fullmatch(piece):
            if message.strip():
                yield first, message
            first, message = line, bytearray()
        elif len(message) <= MAX_TEXT_BYTES:
            message += piece[1:] if _QUOTED.match(piece) else piece
        line += piece.endswith(b"\n")
    if message.strip():
        yield first, message
