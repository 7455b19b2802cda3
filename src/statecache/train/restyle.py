"""Setting plain prose as people's notes have it: under headings, in lists, wrapped, marked up."""

import re
from collections.abc import Iterator
from random import Random
from typing import NamedTuple

from statecache.corpus.chunker import Span, sentence_spans
from statecache.train.records import Passage

Insertion = tuple[int, str]  # a position in the passage, and what goes before it

_MARKABLE = re.compile(r"(?<= )\w{4,}(?: [A-Z]\w+)*(?=[ ,.])")


class Restyled(NamedTuple):
    text: str
    insertions: list[Insertion]

    def locate(self, span: Span) -> Span:
        """Where a span of the passage has come to lie."""
        start, end = span
        return (
            start + sum(len(added) for at, added in self.insertions if at <= start),
            end + sum(len(added) for at, added in self.insertions if at < end),
        )


def restyle(passage: Passage, rng: Random) -> Restyled:
    text = passage.text
    styles = ((0.6, _heading), (0.25, _list), (0.25, _paragraphs), (0.3, _emphasis))
    chosen = [style for share, style in styles if rng.random() < share]
    insertions = sorted((i for style in chosen for i in style(passage, rng)), key=lambda i: i[0])
    for at, added in reversed(insertions):
        text = text[:at] + added + text[at:]
    if rng.random() < 0.4:  # a space becomes a line break, so nothing moves
        text = re.sub(rf"(?m)(.{{{rng.randint(60, 95)}}}\S*) ", "\\1\n", text)
    return Restyled(text, insertions)


def _heading(passage: Passage, rng: Random) -> Iterator[Insertion]:
    titles = [word.capitalize() for word in _MARKABLE.findall(passage.text)]
    title = passage.title if rng.random() < 0.5 else ""
    if title := title or (rng.choice(titles) if titles else ""):
        yield 0, f"{rng.choice(('# ', '## ', '## ', '### ', ''))}{title}\n\n"


def _list(passage: Passage, rng: Random) -> Iterator[Insertion]:
    bullet = rng.choice(("-", "-", "*", None))
    for number, (start, _) in enumerate(sentence_spans(passage.text)[rng.randint(0, 1) :], 1):
        yield start, f"\n{bullet or f'{number}.'} "


def _paragraphs(passage: Passage, rng: Random) -> Iterator[Insertion]:
    starts = (start for start, _ in sentence_spans(passage.text)[1:])
    return ((start, "\n\n") for start in starts if rng.random() < 0.4)


def _emphasis(passage: Passage, rng: Random) -> Iterator[Insertion]:
    mark = rng.choice(("**", "**", "*", "`", "`"))
    for match in _MARKABLE.finditer(passage.text):
        if rng.random() < 0.06:
            yield from ((match.start(), mark), (match.end(), mark))
