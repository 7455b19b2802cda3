"""A document's sections, and the title and headings that each of their chunks carries."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from statecache.corpus.outline import Heading

JOINT = " > "
TITLE_CHARS = 120  # of each title in a heading
LEAST_TITLE_CHARS = 12
TINY_CHARS = 80  # so little before the first heading is no section of its own

# What only labels the next heading: in reStructuredText, MyST and HTML.
_LABELS = re.compile(r"(?:\s++|\.\. _.*|\([\w:.-]++\)=|<a [^<>\n]*+>\s*</a>)*+")
_LINK = re.compile(r"!?\[([^\[\]]*)\](?:\([^()]*\)|\[[^\[\]]*\])")
_ANCHOR = re.compile(r"\{[:#][^{}]*\}|</?(?:a|img|span)\b[^<>]*>|<!--.*?-->|[¶🔗\u200b\uf0c1]")
_EMPHASIS = re.compile(r"\*\*|`|\\(?=\W|_)")
_CLOSING_MARK = re.compile(r"(?:\s#+|\s§|(?<=\w\w)#)\s*$")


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
        elif len(longest.text) > LEAST_TITLE_CHARS:
            clipped = _clipped(longest.text, 3 * len(longest.text) // 4)
            kept[kept.index(longest)] = longest._replace(text=clipped)
        else:
            del kept[0]
    return kept


def joined(titles: Sequence[Title]) -> str:
    return JOINT.join(title.text for title in titles)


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
