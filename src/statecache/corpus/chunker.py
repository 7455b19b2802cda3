"""Cut text into chunks at places that an edit elsewhere does not move.

Greedy packing never falls back into step after an edit, and every chunk that changes costs a
state. So a text is cut at its sections, and an oversize span is split at its strongest boundary,
ties going to the smallest hash of the text just before it, and then each half likewise. That choice
hardly depends on where the span begins or ends.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from statecache.corpus.contents import Markup
from statecache.corpus.outline import (
    Section,
    Title,
    clean_title,
    joined,
    outline,
    sections,
    shortened,
)

Span = tuple[int, int]

MARGIN = 0.25  # of the limit: the least that a cut should leave on either side
HEADING_SHARE = 1 / 3  # of the limit: the most that a heading takes
WHOLE_BLOCK_SHARE = 0.8  # a longer block leaves no room for its lead-in, and may be cut
USUAL_CHARS_PER_TOKEN = 4
MAX_CHARS_PER_TOKEN = 10  # a span longer than this allows is split without being tokenised
HASHED_CHARS = 64

# Each pattern ends where the next piece of text begins.
_PARAGRAPH = r"\n[^\S\n]*\n\s*"
# In prose a line break is only a space, unless an item follows or the line is too long to have
# been wrapped.
_HARD_BREAK = r"\n(?=[ \t]*(?:[-*+•] |\d{1,3}[.)] |\||```))|\n(?=\S)(?<=[^\n]{160}\n)"
_ABBREVIATIONS = "Mr Mrs Ms Dr Prof St Mt Jr Sr No vs cf ca c v Fig Inc Ltd Co Gen Rev e.g i.e"
_SENTENCE = (
    r"[.!?…](?<!\b[A-Z]\.)"
    + "".join(rf"(?<!\b{re.escape(word)}\.)" for word in _ABBREVIATIONS.split())
    + r"[\"'”’)\]*]{0,3}\s++|[。！？][」』”）]?\s*"  # noqa: RUF001
)
_TOP_LEVEL = r"\n[^\S\n]*\n(?=\S)"
_LINE = r"\n"
_CLAUSE = r"[,;:]\s+|[，；、]"  # noqa: RUF001
_WORD = r"\s+"
_SYMBOL = r"[^\w\s]"
_LAST_RESORTS = (_CLAUSE, _WORD, _SYMBOL)

_SENTENCE_END = re.compile("|".join((_PARAGRAPH, _HARD_BREAK, _SENTENCE, r"^#{1,6} .*\n")), re.M)
# A line that ends in a colon, or a term on a line of its own, and the space after it.
_OPENING = re.compile(r"(?::|(?<=\n\n)[*`_]{0,2}\w[^\n:]{0,60}(?<![.!?。])(?=\n\n))(\n\s*)")
_SPACE = re.compile(r"\s*")

WHOLE_CHARS = 1_000_000
PART_CHARS = 250_000
# The strongest first. Each ends where the next part would begin.
_PART_BOUNDARIES = (
    *(rf"\n\n(?={'#' * level} )" for level in (1, 2, 3)),
    *(r"\n\n(?=\S)", r"\n", r"[.!?]\s|。", r"\s"),
)


class Piece(NamedTuple):
    """A chunk: a span of the text, and what it stands under."""

    start: int
    end: int
    heading: str | None
    lead: str  # what is read before it: a line with as much of `heading` as the span lacks


def cut(
    text: str,
    limit: int,
    count_tokens: Callable[[str], int],
    markup: Markup = "markdown",
    title: str | None = None,
) -> Iterator[Piece]:
    """Chunks that cover all of `text` but the whitespace between them.

    Each has at most `limit` tokens, its lead included.
    """
    chunker = _Chunker(text, limit, count_tokens, markup)
    for section in sections(text, chunker.outline.headings, title):
        yield from chunker.split(section)


def chunk_spans(text: str, limit: int, count_tokens: Callable[[str], int]) -> Iterator[Span]:
    return ((piece.start, piece.end) for piece in cut(text, limit, count_tokens))


def sentence_spans(text: str) -> list[Span]:
    cuts = [0, *(match.end() for match in _SENTENCE_END.finditer(text)), len(text)]
    spans = (_trim(text, start, end) for start, end in pairwise(cuts))
    return [(start, end) for start, end in spans if end > start]


def _trim(text: str, start: int, end: int) -> Span:
    while start < end and text[start].isspace():
        start += 1
    while start < end and text[end - 1].isspace():
        end -= 1
    return start, end


class _Chunker:
    def __init__(
        self, text: str, limit: int, count_tokens: Callable[[str], int], markup: Markup
    ) -> None:
        self._text, self._limit, self._count_tokens = text, limit, count_tokens
        self._markup = markup
        self.outline = outline(text, markup)
        self._tables = [block for block in self.outline.blocks if block.header]

    def split(self, section: Section) -> Iterator[Piece]:
        text, limit = self._text, self._limit
        titles_under = cache(partial(self._titles, section))
        pending = [(section.start, section.end)]
        while pending:
            start, end = _trim(text, *pending.pop())
            if start == end:
                continue
            titles = titles_under(self._table_header(start))
            above = joined([title for title in titles if title.start < start])
            lead = above and f"{above}\n"
            if end - start > MAX_CHARS_PER_TOKEN * limit:
                chars_per_token: float = USUAL_CHARS_PER_TOKEN
            elif end - start > 1 and (tokens := self._count_tokens(lead + text[start:end])) > limit:
                chars_per_token = (end - start) / tokens
            else:
                heading = joined([title for title in titles if title.start < end])
                yield Piece(start, end, heading or None, lead)
                continue
            at = self._best_cut(start, end, max(1, int(MARGIN * limit * chars_per_token)))
            pending += [(at, end), (start, at)]

    def _titles(self, section: Section, table_header: str) -> list[Title]:
        titles = section.titles + [Title(clean_title(table_header))] * bool(table_header)
        return shortened(titles, lambda it: self._count_tokens(it) < HEADING_SHARE * self._limit)

    def _table_header(self, at: int) -> str:
        """Of the table that goes on at this place."""
        before = bisect_left(self._tables, at, key=lambda table: table.start)
        table = self._tables[before - 1] if before else None
        return table.header if table and table.start + len(table.header) <= at < table.end else ""

    def _best_cut(self, start: int, end: int, margin: int) -> int:
        natural, forced = self._boundaries
        # A small chunk is better than a cut inside a sentence.
        attempts = ((natural, margin), (natural, 1), (forced, margin))
        cuts = (kind.best(start + gap, end - gap) for kinds, gap in attempts for kind in kinds)
        return next(filter(None, cuts), (start + end) // 2)

    @cached_property
    def _boundaries(self) -> tuple[list["_Boundaries"], list["_Boundaries"]]:
        """The natural kinds and the forced ones, each the strongest first."""
        kind = partial(_Boundaries, self._text)
        forced = [*map(kind, _LAST_RESORTS)]
        if self._markup == "code":
            return [*map(kind, (_TOP_LEVEL, _PARAGRAPH, _LINE))], forced
        held = [*self._unbreakable()]
        lined = [(block.start, block.end) for block in self.outline.blocks if block.is_lined]
        lead_ins = [(block.lead_end, block.start) for block in self.outline.blocks]
        natural = [
            kind(_PARAGRAPH, outside=held + lined),
            kind(_HARD_BREAK, outside=held + lined),
            kind(_PARAGRAPH, outside=held),
            kind(_LINE, outside=held, inside=lined),
            kind(_SENTENCE, outside=held + lined),
        ]
        parting = [kind(_LINE, inside=lead_ins), kind(_LINE, inside=held), kind(_SENTENCE)]
        return natural, parting + forced

    def _unbreakable(self) -> Iterator[Span]:
        """What stays together: a heading and its text, a block and its lead-in, a block itself."""
        text = self._text
        for heading in self.outline.headings:
            space = _SPACE.match(text, heading.end)
            yield heading.start, space.end() if space else heading.end
        yield from (opening.span(1) for opening in _OPENING.finditer(text))
        room = WHOLE_BLOCK_SHARE * self._limit
        for lead_end, start, end, *_ in self.outline.blocks:
            is_short = end - start <= MAX_CHARS_PER_TOKEN * room
            is_whole = is_short and self._count_tokens(text[start:end]) <= room
            yield lead_end, end if is_whole else start


class _Boundaries:
    """The boundaries of one kind in a text, found when first needed."""

    def __init__(
        self,
        text: str,
        pattern: str,
        *,
        outside: Sequence[Span] = (),
        inside: Sequence[Span] | None = None,
    ) -> None:
        self._text, self._pattern, self._outside, self._inside = text, pattern, outside, inside

    def best(self, first: int, last: int) -> int | None:
        low, high = np.searchsorted(self._positions, [first, last + 1])
        if low >= high:
            return None
        hashes = self._hashes[low:high]
        tied = np.flatnonzero(hashes == hashes.min())
        # In repetitive text all tie, and the middle one keeps the recursion shallow.
        return int(self._positions[low + tied[len(tied) // 2]])

    @cached_property
    def _positions(self) -> NDArray[np.int64]:
        ends = (match.end() for match in re.finditer(self._pattern, self._text))
        positions = np.fromiter(ends, np.int64)
        if self._inside is not None:
            positions = positions[_are_within(positions, self._inside)]
        return positions[~_are_within(positions, self._outside)]

    @cached_property
    def _hashes(self) -> NDArray[np.uint64]:
        contexts = (self._text[max(0, at - HASHED_CHARS) : at] for at in map(int, self._positions))
        # Wrapping the lines again must not move a cut.
        unwrapped = (context.replace("\n", " ").encode() for context in contexts)
        return np.fromiter(map(xxhash.xxh3_64_intdigest, unwrapped), np.uint64)


def _are_within(positions: NDArray[np.int64], spans: Sequence[Span]) -> NDArray[np.bool_]:
    """Whether each is after the start of some span, and not after its end."""
    starts, ends = np.sort(np.array(spans, np.int64).reshape(-1, 2), axis=0).T
    return np.greater(np.searchsorted(starts, positions), np.searchsorted(ends, positions))


def part_spans(text: str) -> Iterator[Span]:
    """A very long text is chunked a part at a time, so that a run can stop between two.

    As with chunks, hashes choose where the parts end, so that an edit moves few.
    """
    start = 0
    while len(text) > WHOLE_CHARS and len(text) - start > PART_CHARS:
        end = _part_end(text, start + PART_CHARS // 2, start + PART_CHARS)
        yield start, end
        start = end
    yield start, len(text)


def _part_end(text: str, first: int, last: int) -> int:
    def hash_before(at: int) -> bytes:
        return xxhash.xxh3_64_digest(text[at - HASHED_CHARS : at].encode())

    for pattern in _PART_BOUNDARIES:
        if ends := [match.end() for match in re.compile(pattern).finditer(text, first, last)]:
            return min(ends, key=hash_before)
    return last
