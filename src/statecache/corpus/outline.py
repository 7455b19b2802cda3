"""The headings, code blocks and tables of a text, found in one pass over its lines."""

import re
from typing import NamedTuple

from statecache.corpus.contents import Markup

CODE_INDENT = 4

_LINE = re.compile(r"^([^\S\n]*+)(\S.*)", re.MULTILINE)
_ATX = re.compile(r"(#{1,6})[ \t]+(\S.*)")
_SETEXT = re.compile(r"\n {0,3}(==+|--+)[ \t]*$", re.MULTILINE)
_UNDERLINE = re.compile(r"\n(([-=~^\"'+*#_.:])\2{2,}+|`{4,}+)[ \t]*$", re.MULTILINE)
_OVERLINED = re.compile(r"(([-=~^\"+*#])\2{2,}+)[ \t]*+\n[ \t]*+(\w.*)\n\1[ \t]*$", re.MULTILINE)
_BLANK_LINE_NEXT = re.compile(r"\n[^\S\n]*\n")
_NO_TITLE = re.compile(r"[-*+>] |[|<]|\.\. |\W*$")
_FENCE = re.compile(r"(?:[-*+] +|\d{1,3}[.)] +)?(`{3,}+(?!.*`)|~{3,}+)")
_CODE_DIRECTIVE = re.compile(r"\.\. (?:code|code-block|sourcecode)::")
_DELIMITER_ROW = re.compile(r"\n(?=.*\|)[ \t|:]*+-[-|: \t]*+$", re.MULTILINE)
_ROWS = re.compile(r"(?:\n[^\n|]*+\|.*)++")
_SECOND_ROW = re.compile(r"\n[ \t]*\|")


class Heading(NamedTuple):
    start: int
    end: int
    level: int
    title: str  # as it is written


class Block(NamedTuple):
    """Code, a table, or anything else that is indented under the line before it."""

    lead_end: int  # of the text that leads in to it; its own start if there is none
    start: int
    end: int
    is_lined: bool  # its line breaks are more than spaces
    header: str = ""  # a table's first row


class Outline(NamedTuple):
    headings: list[Heading]
    blocks: list[Block]


def outline(text: str, markup: Markup) -> Outline:
    return Outline([], []) if markup == "code" else _Scanner(text, markup == "markdown").scan()


class _Scanner:
    def __init__(self, text: str, is_markdown: bool) -> None:
        self._text, self._is_markdown = text, is_markdown
        self._levels: dict[str, int] = {}  # reStructuredText ranks underlines as they first appear

    def scan(self) -> Outline:
        headings: list[Heading] = []
        blocks: list[Block] = []
        at, lead = 0, None
        while line := _LINE.search(self._text, at):
            opens_paragraph = lead is None or line.start() > at + 1
            if heading := self._heading(line, opens_paragraph):
                headings.append(heading)
                at, lead = heading.end, None
            elif block := self._block(line, lead, opens_paragraph):
                blocks.append(block)
                at, lead = block.end, None
            else:
                at, lead = line.end(), line
        return Outline(headings, blocks)

    def _heading(self, line: re.Match[str], opens_paragraph: bool) -> Heading | None:
        text, start, end = self._text, line.start(2), line.end()
        if len(line[1]) >= CODE_INDENT:
            return None
        if atx := _ATX.match(line[2]):
            # Elsewhere such a line is as often a comment or root's prompt, unless it stands alone.
            stands_alone = opens_paragraph and not line[1] and _BLANK_LINE_NEXT.match(text, end)
            is_heading = self._is_markdown or stands_alone
            return Heading(start, end, len(atx[1]), atx[2]) if is_heading else None
        if not opens_paragraph:
            return None
        if self._is_markdown:
            under = _SETEXT.match(text, end)
            if under and not (_NO_TITLE.match(line[2]) or _FENCE.match(line[2])):
                return Heading(start, under.end(), 1 if under[1][0] == "=" else 2, line[2])
        elif over := _OVERLINED.match(text, start):
            return Heading(start, over.end(), self._level(2 * over[2]), over[3])
        elif under := _UNDERLINE.match(text, end):
            is_long_enough = 2 * len(under[1]) >= len(line[2].rstrip())  # people miscount
            if is_long_enough and not _NO_TITLE.match(line[2]):
                return Heading(start, under.end(), self._level(under[1][0]), line[2])
        return None

    def _level(self, style: str) -> int:
        return self._levels.setdefault(style, len(self._levels) + 1)

    def _block(
        self, line: re.Match[str], lead: re.Match[str] | None, opens_paragraph: bool
    ) -> Block | None:
        start, end = line.start(2), line.end()
        lead_end = lead.end() if lead else start
        if (fence := _FENCE.match(line[2])) and (self._is_markdown or fence[1] == "```"):
            return Block(lead_end, start, self._fence_end(end, fence[1]), True)
        if "|" in line[2] and (rows := self._rows_after(line)):
            return Block(lead_end, start, rows.end(), True, line[2].rstrip())
        if _CODE_DIRECTIVE.match(line[2]):
            return Block(lead_end, start, self._indented_end(end, len(line[1])), True)
        if lead and opens_paragraph:
            deeper = len(line[1].expandtabs(CODE_INDENT)) - len(lead[1].expandtabs(CODE_INDENT))
            if deeper >= (1 if lead[2].rstrip().endswith(":") else CODE_INDENT):
                return Block(lead_end, start, self._indented_end(end, len(lead[1])), False)
        return None

    def _rows_after(self, header: re.Match[str]) -> re.Match[str] | None:
        second = _SECOND_ROW if header[2].startswith("|") else _DELIMITER_ROW
        is_table = second.match(self._text, header.end())
        return _ROWS.match(self._text, header.end()) if is_table else None

    def _fence_end(self, at: int, fence: str) -> int:
        for line in _LINE.finditer(self._text, at):
            if line[2].startswith(fence) and not line[2].rstrip().strip(fence[0]):
                return line.end()
        return len(self._text)

    def _indented_end(self, at: int, outer_indent: int) -> int:
        for line in _LINE.finditer(self._text, at):
            if len(line[1]) <= outer_indent or (self._is_markdown and _FENCE.match(line[2])):
                break
            at = line.end()
        return at
