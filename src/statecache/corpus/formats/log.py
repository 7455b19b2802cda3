"""A log, without the codes that colour it on a terminal: they would stick to its words."""

import re
from typing import BinaryIO

from statecache.corpus.contents import Contents, Document, Options
from statecache.corpus.decoding import COLOUR_CODE, as_text


def read(stream: BinaryIO, options: Options) -> Contents:
    yield Document(re.sub(COLOUR_CODE, "", as_text(stream.read(), options.encoding).read()))
