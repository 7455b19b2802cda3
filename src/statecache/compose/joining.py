"""Keys and values of chunks, joined as a set: each has seen the prefix and itself (sets.py)."""

import math
from collections.abc import Sequence

import numpy as np

from statecache.codec.packing import run_in, unpack_part
from statecache.model.state import Attended, Floats, Packed, Run


def join(prefix: Attended, chunks: Sequence[Packed], relevance: Floats) -> Attended:
    """A chunk draws attention, and takes up positions, in proportion to its relevance.

    Equal relevance gives Set-LLM's positions, and one-hot relevance that chunk alone.
    """
    presence = (relevance / relevance.max()).tolist()
    present = [(chunk, share) for chunk, share in zip(chunks, presence, strict=True) if share]
    runs = (run_in(chunk, math.log(share)) for chunk, share in present)
    length = round(sum(share * run_in(chunk).tokens for chunk, share in present))
    return Attended((*prefix.runs, *runs), prefix.position + length)


def average(prefix: Attended, chunks: Sequence[Packed], relevance: Floats) -> Attended:
    """Document souping's control, which fails: a position is the mean of those that reach it."""
    lengths = [run_in(chunk).tokens for chunk in chunks]
    weights = relevance[:, None] * (np.arange(max(lengths)) < np.array(lengths)[:, None])
    weights /= weights.sum(0)
    layers, heads, _, head_dim = chunks[0]["keys"].shape
    means = {}
    for part in ("keys", "values"):
        mean = means[part] = np.zeros((layers, heads, max(lengths), head_dim), np.float32)
        for chunk, shares, length in zip(chunks, weights, lengths, strict=True):
            mean[..., :length, :] += unpack_part(chunk, part) * shares[:length, None]
    return Attended((*prefix.runs, Run(means)), prefix.position + max(lengths))
