"""XML of any vocabulary, as `name: text`. Everything stays on the line where it stood."""

import re
from html.entities import html5
from typing import BinaryIO
from xml.parsers import expat

from statecache.corpus.contents import (
    MAX_TEXT_BYTES,
    Contents,
    Document,
    Options,
    Unreadable,
    require_within,
)
from statecache.corpus.decoding import markup_text
from statecache.corpus.formats.typeset import END, SUB, SUPER, flattened

_SCRIPTS = {"sup": SUPER, "superscript": SUPER, "sub": SUB, "subscript": SUB}
_WITHIN_WORDS = {"b", "i", "u", "em", "strong", "bold", "italic", "emphasis", "span", *_SCRIPTS}
_BASE64 = re.compile(r"[A-Za-z0-9+/]{64,}={0,2}")
_DIGEST_CHARS = 128  # a longer run of base64 is a picture or a key; so is one wrapped over lines


def read_xml(stream: BinaryIO, options: Options) -> Contents:
    source = markup_text(stream.read(), options.encoding)
    if not (markup := source.lstrip()):
        return
    parser = expat.ParserCreate()  # it fetches nothing, and bounds how far entities may swell
    writer = _Writer(parser)
    try:
        parser.Parse(markup, True)
    except expat.ExpatError as error:
        raise Unreadable(f"it is not valid XML ({error}); fix or exclude it") from error
    blank_lines = "\n" * source.count("\n", 0, len(source) - len(markup))
    yield Document(blank_lines + flattened("".join(writer.pieces)))


class _Writer:
    def __init__(self, parser: expat.XMLParserType) -> None:
        self.pieces: list[str] = []
        self._parser, self._line, self._length = parser, 1, 0
        self._in_text = [False]  # for each open element: what opens in it is part of a sentence
        self._gap, self._was_base64, self._tags = "", False, set[str]()  # since the last text
        parser.StartElementHandler, parser.EndElementHandler = self._enter, self._leave
        parser.CharacterDataHandler = self._text
        parser.SkippedEntityHandler = lambda name, _: self._text(html5.get(f"{name};", f"&{name};"))

    def _enter(self, tag: str, attributes: dict[str, str]) -> None:
        name = tag.rpartition(":")[2]
        if not self._in_text[-1]:
            self._gap = " " if self.pieces and self.pieces[-1].endswith(":") else "; "
            fields = [
                f"{key.rpartition(':')[2]}: {value}"
                for key, value in attributes.items()
                if not key.startswith(("xmlns", "xsi:"))
            ]
            self._write(f"{name} ({', '.join(fields)}):" if fields else f"{name}:")
            self._gap = " "
        elif name in _SCRIPTS:
            self._write(_SCRIPTS[name])
        self._tags.add(name)
        self._in_text.append(self._in_text[-1])

    def _leave(self, tag: str) -> None:
        self._in_text.pop()
        self._tags.add(name := tag.rpartition(":")[2])
        if self._in_text[-1] and name in _SCRIPTS:
            self.pieces.append(END)

    def _text(self, text: str) -> None:
        if words := " ".join(text.split()):
            is_base64 = bool(_BASE64.fullmatch(words))
            if not (is_base64 and (self._was_base64 or len(words) > _DIGEST_CHARS)):
                self._gap = self._gap or " " * (text[0].isspace() or self._is_parted(text))
                self._write(words)
            self._in_text[-1], self._was_base64 = True, is_base64
        self._gap, self._tags = self._gap or " " * text[-1:].isspace(), set()

    def _is_parted(self, text: str) -> bool:
        """Whether only tags keep it from running into the number or word before it."""
        seam = self.pieces[-1][-1] + text[0]
        if self._tags <= _WITHIN_WORDS:
            return bool(self._tags) and seam.isdigit()
        return bool(re.fullmatch(r"[\w.,:;!?]\w", seam))

    def _write(self, text: str) -> None:
        line = self._parser.CurrentLineNumber
        newlines, self._line = line - self._line, line
        self.pieces.append(("\n" * newlines or self._gap * bool(self.pieces)) + text)
        self._gap, self._was_base64, self._length = "", False, self._length + len(text)
        require_within(self._length, MAX_TEXT_BYTES, "its text is")
