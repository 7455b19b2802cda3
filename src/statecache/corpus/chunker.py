"""Cut text into chunks at places that an edit elsewhere does not move.

Greedy packing never falls back into step after an edit, and every chunk that changes costs a
state. So an oversize span is split at its strongest boundary, ties going to the smallest hash of
the text just before it, and then each half likewise. That choice hardly depends on where the span
begins or ends.
"""

import re
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np
import xxhash
from numpy.typing import NDArray

Span = tuple[int, int]

MARGIN = 0.25  # of the limit: the least that a cut should leave on either side
USUAL_CHARS_PER_TOKEN = 4
MOST_CHARS_PER_TOKEN = 10  # a span longer than this allows is split without being tokenised
HASHED_CHARS = 64

# Each pattern ends where the next piece of text begins.
_HEADING = r"\n(?=#{1,6} )"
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

_AFTER_HEADING = re.compile(r"^#{1,6} .*\n\s*", re.MULTILINE)
_SENTENCE_END = re.compile("|".join((_PARAGRAPH, _HARD_BREAK, _SENTENCE, r"^#{1,6} .*\n")), re.M)


def chunk_spans(
    text: str, limit: int, count_tokens: Callable[[str], int], *, prose: bool = True
) -> Iterator[Span]:
    """Spans of at most `limit` tokens that cover all of `text` but the whitespace between them."""
    patterns = (
        (_HEADING, _PARAGRAPH, _HARD_BREAK, _SENTENCE) if prose else (_TOP_LEVEL, _PARAGRAPH, _LINE)
    )
    natural = [_Boundaries(text, pattern, prose) for pattern in patterns]
    forced = [_Boundaries(text, pattern, prose) for pattern in _LAST_RESORTS]
    pending = [(0, len(text))]
    while pending:
        start, end = _trim(text, *pending.pop())
        if end - start > MOST_CHARS_PER_TOKEN * limit:
            chars_per_token: float = USUAL_CHARS_PER_TOKEN
        elif end - start > 1 and (tokens := count_tokens(text[start:end])) > limit:
            chars_per_token = (end - start) / tokens
        else:
            if end > start:
                yield start, end
            continue
        margin = max(1, int(MARGIN * limit * chars_per_token))
        # A small chunk is better than a cut inside a sentence.
        attempts = ((natural, margin), (natural, 1), (forced, margin))
        cuts = (kind.best(start + gap, end - gap) for kinds, gap in attempts for kind in kinds)
        cut = next(filter(None, cuts), (start + end) // 2)
        pending += [(cut, end), (start, cut)]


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


class _Boundaries:
    """The boundaries of one kind in a text, found when first needed."""

    def __init__(self, text: str, pattern: str, prose: bool) -> None:
        self._text, self._pattern, self._prose = text, pattern, prose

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
        positions = self._ends(re.compile(self._pattern))
        if self._prose:  # a heading stays with what it heads
            return np.setdiff1d(positions, self._ends(_AFTER_HEADING), assume_unique=True)
        return positions

    @cached_property
    def _hashes(self) -> NDArray[np.uint64]:
        contexts = (self._text[max(0, at - HASHED_CHARS) : at] for at in map(int, self._positions))
        # Wrapping the lines anew must not move a cut.
        unwrapped = (context.replace("\n", " ").encode() for context in contexts)
        return np.fromiter(map(xxhash.xxh3_64_intdigest, unwrapped), np.uint64)

    def _ends(self, pattern: re.Pattern[str]) -> NDArray[np.int64]:
        return np.fromiter((match.end() for match in pattern.finditer(self._text)), np.int64)
