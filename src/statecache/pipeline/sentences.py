"""A chunk as a reader points into it: sentences, list items, rows, and code with its lead-in."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from statecache.compose.pointer import Regions
from statecache.corpus.chunker import Span, sentence_spans
from statecache.model.tokenizer import Prompts
from statecache.store.chunks import Chunk

MOST_WORDS = 80  # a longer run with no full stop, such as a listing, is taken line by line
LEAST_WORDS = 3
CHECKED_TOKENS, CHECKED_HEADING_CHARS = 64, 50

_FENCED = re.compile(r"^[ \t]*(```|~~~).*?(?:\n[ \t]*\1[`~]*|\Z)", re.DOTALL | re.MULTILINE)
_HEADING = re.compile(r"#{1,6} .*|(?:([=~^*#-])\1{2,}\n)?.+\n([=~^*#-])\2{2,}")
_ITEM = re.compile(r"[-*+•] |\d{1,3}[.)]\s|\|")
_LINE = re.compile(r"\S(?:.*\S)?")


class Sentences(NamedTuple):
    spans: list[Span]  # in the chunk's text
    tokens: list[int]  # of all that the model read, with the heading and the separator
    places: NDArray[np.int64]  # (tokens, 2): each one's span in the text; negative before it
    owners: NDArray[np.int64]  # (tokens,): 1 + the number of its sentence, or 0


def sentences_of(chunk: Chunk, prompts: Prompts) -> Sentences:
    tokens, offsets = prompts.tokenizer.encode_with_spans(chunk.headed)
    places = np.array(offsets + [(0, 0)] * len(prompts.separator), np.int64) - len(chunk.lead)
    spans, owners = split(chunk.text), np.zeros(len(places), np.int64)
    for number, (start, end) in enumerate(spans, 1):
        owners[(places[:, 1] > start) & (places[:, 0] < end)] = number
    return Sentences(spans, tokens + prompts.separator, places, owners)


def regions_of(
    pool: Sequence[Sentences], relevance: Sequence[float], prefix_tokens: int
) -> tuple[Regions, NDArray[np.int64]]:
    """The pointer's regions, and that of each token of the prefix and the chunks, in this order.

    Each chunk has one for its heading, and then one for each sentence.
    """
    sizes = [1 + len(each.spans) for each in pool]
    firsts = np.cumsum([1, *sizes])
    of_chunks = (first + each.owners for first, each in zip(firsts, pool, strict=False))
    owners = np.concatenate([np.zeros(prefix_tokens, np.int64), *of_chunks])
    chunk = np.repeat(np.arange(-1, len(pool)), [1, *sizes])
    can_answer = np.ones(len(chunk), bool)
    can_answer[[0, *firsts[:-1]]] = False
    log_relevance = np.log([*relevance, max(relevance)]) - np.log(max(relevance))
    tokens = np.bincount(owners, minlength=len(chunk)).clip(1).astype(np.float32)
    return Regions(chunk, log_relevance[chunk].astype(np.float32), tokens, can_answer), owners


def quotation(chunk: Chunk, span: Span, prompts: Prompts) -> list[int]:
    """What follows the question when a sentence is checked. It ends as the question does."""
    heading = (chunk.heading or "")[-CHECKED_HEADING_CHARS:].split(" > ")[-1]
    words = " ".join(chunk.text[span[0] : span[1]].split())
    tokens = prompts.tokenizer.encode(f"\n{heading}: {words}" if heading else f"\n{words}")
    return tokens[:CHECKED_TOKENS] + prompts.cue


def split(text: str) -> list[Span]:
    """At least one span. Headings are in none, unless there is nothing else."""
    spans: list[Span] = []
    is_open = False  # the last span leads up to something
    for start, end, is_code in _pieces(text):
        piece = text[start:end]
        if not is_code and _HEADING.fullmatch(piece):
            is_open = False
            continue
        if is_open and not (_ITEM.match(piece) and text[spans[-1][1] - 1] == ":"):
            start = spans.pop()[0]
        elif is_code and spans and not text[spans[-1][1] : start].strip():
            start = start if text[: spans[-1][1]].endswith(("```", "~~~")) else spans.pop()[0]
        spans.append((start, end))
        is_short = len(text[start:end].split()) < LEAST_WORDS and end - start < 30
        is_open = not is_code and (is_short or piece.endswith(":"))
        is_open &= len(text[start:end].split()) < MOST_WORDS // 2
    return spans or [(0, len(text))]


def _pieces(text: str) -> Iterator[tuple[int, int, bool]]:
    """Each with whether it is a fenced block."""
    done = 0
    for block in [*_FENCED.finditer(text), None]:
        first, last = block.span() if block else (len(text), len(text))
        for start, end in sentence_spans(text[done:first]):
            if len(text[done + start : done + end].split()) > MOST_WORDS:
                lines = _LINE.finditer(text, done + start, done + end)
                yield from ((*line.span(), False) for line in lines)
            else:
                yield done + start, done + end, False
        if block:
            yield last - len(block[0].lstrip()), first + len(block[0].rstrip()), True
        done = last
