"""A passage's lines on a terminal. Prose is wrapped anew; what may be code keeps its lines."""

import re
import textwrap
from collections.abc import Iterator

WRAPPED_CHARS = 40  # a line that is shorter was ended on purpose

FENCE = re.compile(r"\s*(```|~~~)")
_NOT_PROSE = re.compile(r"$|\s|[#>|$%]|[-*+•]\s|\w{1,2}[.)]\s|[-=~]{3}")  # at a line's start
_INLINE_CODE = re.compile(r"`[^`]*`")
_SIGNS_OF_CODE = re.compile(r"\s--?[a-zA-Z]|[=|\\{}\t]|&&|\$[A-Za-z(]|[^\s.!?] {3}")
_SENTENCE_END = re.compile(r"""[^\s.][.!?:]["'”’)*_]*\s*$|\w[.!?] +[A-Z][^\n]*$|[。！？]""")  # noqa: RUF001


def unwrapped(text: str) -> str:
    """With spaces for the line breaks within prose, so that every offset stays."""
    return "\n".join(line for line, _ in _logical_lines(text))


def laid_out(text: str, width: int, marks: str = "") -> list[str]:
    """`marks` are characters that are no part of the text."""
    lines = []
    for line, is_prose in _logical_lines(text, marks):
        lines += wrapped(line, width) if is_prose else [line.rstrip()]
    return lines


def wrapped(prose: str, width: int) -> list[str]:
    """Never within a `command`, which may be copied."""
    glued = _INLINE_CODE.sub(lambda code: code[0].replace(" ", "\0"), prose)
    lines = textwrap.wrap(glued, width, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]


def _logical_lines(text: str, marks: str = "") -> Iterator[tuple[str, bool]]:
    """Each with whether it is prose. In doubt it is not: that costs only a ragged edge."""
    lines = text.split("\n")
    bare = text.translate(dict.fromkeys(map(ord, marks))).split("\n")
    at, in_fence = 0, False
    while at < len(lines):
        end, is_fence = at + 1, bool(FENCE.match(bare[at]))
        in_fence ^= is_fence
        may_be_prose = not (in_fence or is_fence or _NOT_PROSE.match(bare[at]))
        while may_be_prose and end < len(lines) and _runs_on(bare[end - 1], bare[end]):
            end += 1
        words = _INLINE_CODE.sub("code", "\n".join(bare[at:end]))
        if may_be_prose and _SENTENCE_END.search(words) and not _SIGNS_OF_CODE.search(words):
            yield " ".join(lines[at:end]).replace("\r", " "), True
        else:
            yield from ((line, False) for line in lines[at:end])
        at = end


def _runs_on(line: str, following: str) -> bool:
    is_full = len(line) >= WRAPPED_CHARS and not line.rstrip().endswith(":")
    return is_full and not (_NOT_PROSE.match(following) or FENCE.match(following))
