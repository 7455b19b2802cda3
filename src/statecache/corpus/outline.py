"""A text's headings, code blocks, tables and sections, and the titles that a chunk carries."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from statecache.corpus.contents import Markup

CODE_INDENT = 4
MISCOUNT_CHARS = 4  # a rule that overshoots a sentence by more is a divider, not an underline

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

TITLE_SEPARATOR = " > "
TITLE_CHARS = 120  # of each title in a heading
MIN_TITLE_CHARS = 12
TINY_CHARS = 80  # so little before the first heading is no section of its own

# What only labels the next heading: in reStructuredText, MyST and HTML.
_LABELS = re.compile(r"(?:\s++|\.\. _.*|\([\w:.-]++\)=|<a [^<>\n]*+>\s*</a>)*+")
_LINK = re.compile(r"!?\[([^\[\]]*)\](?:\([^()]*\)|\[[^\[\]]*\])")
_ANCHOR = re.compile(r"\{[:#][^{}]*\}|</?(?:a|img|span)\b[^<>]*>|<!--.*?-->|[¶🔗\u200b\uf0c1]")
_EMPHASIS = re.compile(r"\*\*|`|\\(?=\W|_)")
_CLOSING_MARK = re.compile(r"(?:\s#+|\s§|(?<=\w\w)#)\s*$")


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


def has_open_fence(text: str) -> bool:
    """Tildes do not count: without the markup, they may as well underline a heading."""
    return text.count("```") % 2 == 1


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
            title, rule = line[2].rstrip(), under[1]
            is_long_enough = 2 * len(rule) >= len(title)  # people miscount
            is_divider = title.endswith(".") and len(rule) > len(title) + MISCOUNT_CHARS
            if is_long_enough and not (is_divider or _NO_TITLE.match(line[2])):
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


class Title(NamedTuple):
    text: str
    start: int = -1  # where it stands in the document's text, if it does


class Section(NamedTuple):
    start: int
    end: int
    titles: list[Title]  # the outermost first


def sections(text: str, headings: Sequence[Heading], title: str | None) -> Iterator[Section]:
    """They cover `text`. A heading with nothing under it goes with the next section."""
    of_document = [Title(cleaned)] if title and (cleaned := clean_title(title)) else []
    open_headings: list[tuple[int, Title]] = []
    titles, start, body_start = of_document, 0, 0
    for number, heading in enumerate(headings):
        is_bare = _LABELS.fullmatch(text, body_start, heading.start)
        if not (is_bare or (number == 0 and len(text[: heading.start].strip()) <= TINY_CHARS)):
            yield Section(start, heading.start, titles)
            start = heading.start
        while open_headings and open_headings[-1][0] >= heading.level:
            open_headings.pop()
        if cleaned := clean_title(heading.title):
            open_headings.append((heading.level, Title(cleaned, heading.start)))
        titles = _without_repeats([*of_document, *(title for _, title in open_headings)])
        body_start = heading.end
    yield Section(start, len(text), titles)


def clean_title(title: str) -> str:
    """On one line, without its links, anchors and permalink marks."""
    title = _ANCHOR.sub("", _LINK.sub(r"\1", title[: 8 * TITLE_CHARS]))
    title = " ".join(_EMPHASIS.sub("", title).split())
    return _clipped(_CLOSING_MARK.sub("", title), TITLE_CHARS)


def shortened(titles: Sequence[Title], fits: Callable[[str], bool]) -> list[Title]:
    """The first and the last two say the most, so those between go before any is clipped."""
    kept = list(titles)
    while kept and not fits(joined(kept)):
        longest = max(kept, key=lambda title: len(title.text))
        if len(kept) > 3:
            del kept[1]
        elif len(longest.text) > MIN_TITLE_CHARS:
            clipped = _clipped(longest.text, 3 * len(longest.text) // 4)
            kept[kept.index(longest)] = longest._replace(text=clipped)
        else:
            del kept[0]
    return kept


def joined(titles: Sequence[Title]) -> str:
    return TITLE_SEPARATOR.join(title.text for title in titles)


def _without_repeats(titles: list[Title]) -> list[Title]:
    """A document's title is often its first heading, alone or with the name of the site."""
    if len(titles) < 2 or titles[0].start >= 0:
        return titles
    title, first = (" ".join(["", *re.findall(r"\w+", t.text.casefold()), ""]) for t in titles[:2])
    if title in first:
        return titles[1:]
    return [titles[0], *titles[2:]] if first in title else titles


def _clipped(title: str, chars: int) -> str:
    if len(title) <= chars:
        return title
    return title[: chars + 1].rpartition(" ")[0] or title[:chars]
