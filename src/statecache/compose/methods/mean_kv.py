"""Document souping's control, which fails: keys and values are averaged, as its states are."""

from collections.abc import Sequence

import numpy as np

from statecache.arrays import Floats
from statecache.codec.packing import run_in, unpack_part
from statecache.compose.methods import Method
from statecache.compose.methods.soup import soup
from statecache.model.state import KVCache, KVSegment, Packed


def average(prefix: KVCache, chunks: Sequence[Packed], relevance: Floats) -> KVCache:
    """A position is the mean of the chunks that reach it."""
    lengths = [run_in(chunk).tokens for chunk in chunks]
    weights = relevance[:, None] * (np.arange(max(lengths)) < np.array(lengths)[:, None])
    weights /= weights.sum(0)
    layers, heads, _, head_dim = chunks[0]["keys"].shape
    means = {}
    for part in ("keys", "values"):
        mean = means[part] = np.zeros((layers, heads, max(lengths), head_dim), np.float32)
        for chunk, shares, length in zip(chunks, weights, lengths, strict=True):
            mean[..., :length, :] += unpack_part(chunk, part) * shares[:length, None]
    return KVCache((*prefix.runs, KVSegment(means)), prefix.position + max(lengths))


METHOD = Method(soup, attend=average, differs_in="attended")
