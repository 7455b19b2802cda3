"""Sets, whose order a model must not see (Set-LLM, arXiv 2505.15433).

In a prompt they take a mask and positions. Cached chunks are a set already, as each has seen only
the prefix and itself, so their keys and values are simply joined.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from statecache.arrays import Floats, Tokens
from statecache.codec.packing import segment_in
from statecache.model.state import KVCache, KVSegment, Packed
from statecache.settings import Mask, Positions

Prompt = Sequence[Sequence[Tokens]]  # sets, one after another. Ordinary text is a set of one
Indices = NDArray[np.int64]


class Scheme(NamedTuple):
    mask: Mask = "causal-set"
    positions: Positions = "set"


class Arranged(NamedTuple):
    """A prompt and its possible answers, for one pass. Each answer sees the prompt and itself."""

    tokens: Indices
    positions: Indices
    visible: NDArray[np.bool_]  # (tokens, tokens): whether that of a row sees that of a column
    # One of each for every token of every answer:
    targets: Indices
    sources: Indices  # the index of the token that predicts it
    answers: Indices  # the answer that it belongs to


def arrange(prompt: Prompt, answers: Sequence[Tokens], scheme: Scheme) -> Arranged:
    """`prompt` must end in ordinary text, or the first token of an answer would have no source."""
    rows: list[tuple[int, int, int, int]] = []  # a token, its position, set, and element of that
    position = 0
    for number, elements in enumerate(prompt):
        for index, element in enumerate(elements):
            first = position if scheme.positions == "set" else len(rows)
            rows += ((token, at, number, index) for at, token in enumerate(element, first))
        position += sum(map(len, elements))

    in_prompt = len(rows)
    first = position if scheme.positions == "set" else in_prompt
    scored: list[tuple[int, int, int]] = []
    for index, answer in enumerate(answers):  # nothing follows its last token, so that is not read
        sources = [in_prompt - 1, *range(len(rows), len(rows) + len(answer) - 1)]
        scored += ((token, source, index) for token, source in zip(answer, sources, strict=True))
        rows += ((token, at, len(prompt), index) for at, token in enumerate(answer[:-1], first))

    tokens, positions, sets, members = np.array(rows).T
    visible = np.tri(len(rows), dtype=bool)
    if scheme.mask.startswith("prefix"):
        visible[:in_prompt, :in_prompt] = True
    siblings = (sets[:, None] == sets) & (members[:, None] != members)
    if not scheme.mask.endswith("set"):
        siblings[:in_prompt] = False
    positions = positions * (scheme.positions != "none")
    return Arranged(tokens, positions, visible & ~siblings, *np.array(scored).T)


def join(prefix: KVCache, chunks: Sequence[Packed], relevance: Floats) -> KVCache:
    """A chunk draws attention, and takes up positions, in proportion to its relevance.

    Equal relevance gives Set-LLM's positions, and one-hot relevance that chunk alone.
    """
    strength = (relevance / relevance.max()).tolist()
    present = [(chunk, share) for chunk, share in zip(chunks, strength, strict=True) if share]
    segments = (segment_in(chunk, math.log(share)) for chunk, share in present)
    length = joined_length([segment_in(chunk).tokens for chunk in chunks], relevance)
    return KVCache((*prefix.runs, *segments), prefix.position + length)


def weigh_latest(cache: KVCache, lengths: Sequence[int], strength: Sequence[float]) -> KVCache:
    """The chunks of its latest read draw attention as if they had been joined."""
    *earlier, latest = cache.runs
    bounds = pairwise(np.cumsum([0, *lengths]))
    segments = (
        KVSegment(
            {name: it[..., start:end, :] for name, it in latest.parts.items()}, math.log(share)
        )
        for (start, end), share in zip(bounds, strength, strict=True)
    )
    return KVCache((*earlier, *segments), cache.position)


def joined_length(lengths: Sequence[int], relevance: Floats) -> int:
    strength = (relevance / relevance.max()).tolist()
    return round(sum(share * length for share, length in zip(strength, lengths, strict=True)))
