"""A very long text is chunked a part at a time, so that a run can stop between two."""

import re
from collections.abc import Iterator

import xxhash

WHOLE_CHARS = 1_000_000
PART_CHARS = 250_000
HASHED_CHARS = 64

# The strongest first. Each ends where the next part would begin.
_BOUNDARIES = (
    *(rf"\n\n(?={'#' * level} )" for level in (1, 2, 3)),
    *(r"\n\n(?=\S)", r"\n", r"[.!?]\s|。", r"\s"),
)


def part_spans(text: str) -> Iterator[tuple[int, int]]:
    """They cover it. As with chunks, hashes choose the seams, so that an edit moves few."""
    start = 0
    while len(text) > WHOLE_CHARS and len(text) - start > PART_CHARS:
        end = _boundary(text, start + PART_CHARS // 2, start + PART_CHARS)
        yield start, end
        start = end
    yield start, len(text)


def _boundary(text: str, first: int, last: int) -> int:
    for pattern in _BOUNDARIES:
        if ends := [match.end() for match in re.compile(pattern).finditer(text, first, last)]:
            return min(
                ends, key=lambda at: xxhash.xxh3_64_digest(text[at - HASHED_CHARS : at].encode())
            )
    return last
