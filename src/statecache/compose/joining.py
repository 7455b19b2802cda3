"""Keys and values of chunks, joined as a set: each has seen the prefix and itself (sets.py)."""

import math
from collections.abc import Sequence

from statecache.arrays import Floats
from statecache.codec.packing import run_in
from statecache.model.state import Attended, Packed


def join(prefix: Attended, chunks: Sequence[Packed], relevance: Floats) -> Attended:
    """A chunk draws attention, and takes up positions, in proportion to its relevance.

    Equal relevance gives Set-LLM's positions, and one-hot relevance that chunk alone.
    """
    presence = (relevance / relevance.max()).tolist()
    present = [(chunk, share) for chunk, share in zip(chunks, presence, strict=True) if share]
    runs = (run_in(chunk, math.log(share)) for chunk, share in present)
    length = joined_length([run_in(chunk).tokens for chunk in chunks], relevance)
    return Attended((*prefix.runs, *runs), prefix.position + length)


def joined_length(lengths: Sequence[int], relevance: Floats) -> int:
    presence = (relevance / relevance.max()).tolist()
    return round(sum(share * length for share, length in zip(presence, lengths, strict=True)))
