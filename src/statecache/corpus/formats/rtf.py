"""RTF, as WordPad, TextEdit and Word save it."""

import re
from typing import BinaryIO

from statecache.corpus.contents import Contents, Document, Options, Unreadable, naming_damage
from statecache.corpus.formats import office

# As `office` explains. A control word may be followed by 0, which turns it off.
_RESTYLED = {
    b"super": rb"\i0\b",
    b"sub": rb"\b0\i",
    b"nosupersub": rb"\b0\i0",
    b"up": rb"\b",
    b"dn": rb"\i",
    b"v": rb"\strike",
    b"deleted": rb"\strike",
    b"b": rb"\expnd",  # of no consequence to the text
    b"i": rb"\expnd",
}
_CONTROL = re.compile(rb"\\\\|\\(%s)(?![a-zA-Z])" % b"|".join(_RESTYLED))


def read(stream: BinaryIO, options: Options) -> Contents:
    data = stream.read().removeprefix(b"\xef\xbb\xbf").lstrip()
    if not data:
        return
    if not data.startswith(rb"{\rtf"):
        raise Unreadable("it is not RTF; give it the suffix of what it is")
    with naming_damage("RTF"):
        text = office.text_of(_CONTROL.sub(lambda it: _RESTYLED.get(it[1], it[0]), data), "rtf")
    yield Document(text)
