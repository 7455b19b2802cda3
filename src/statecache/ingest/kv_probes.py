"""Measuring what a model needs of its cached keys and values, with no labels and no gradients.

Within a layer, a head's sensitivity follows from the probes' attention: it is how far an error
moves the layer's output. What such a move costs differs by layer, and is measured by trying.
"""

from collections.abc import Iterator, Sequence
from heapq import nlargest
from typing import cast

import numpy as np
from numpy.typing import NDArray

from statecache.arrays import Floats, rotated, softmax
from statecache.codec.allocation import lost_at
from statecache.codec.kv import KVCodec, KVMoments, KVProfile, unrotated
from statecache.codec.packing import KV_PARTS, segment_in, unpack_part
from statecache.codec.profile import TINY
from statecache.corpus.chunker import chunk_spans
from statecache.engine.chunk_encoder import ChunkEncoder
from statecache.engine.interface import TransformerStream
from statecache.ingest.probes import Probe, read_states
from statecache.model.state import KVCache, Packed, State
from statecache.model.weights import Weights
from statecache.progress import Reporter
from statecache.sample import sample_documents

SAMPLE_CHUNKS = 32
GAP = 8  # tokens: enough to make the model copy, which is what attention is for
BANDS = 4  # of layers. Their keys cost a pass for each probe, and so do their values
ASKING_STRIDE = 5  # of the tokens whose attention is looked at
TRIAL_BITS, TRIAL_TOKENS = 1.25, 128  # for each value on average, in a chunk of this length
# A band is taken to cost at least this share of the mean, as so few probes may all miss its use.
MIN_COST = 0.1


def profile_kv(encoder: ChunkEncoder, sample: Sequence[str], reporter: Reporter) -> KVProfile:
    texts = _with_prose(encoder, sample)
    moments, probes, sensitivity = KVMoments(encoder.model.config), [], np.zeros((), np.float32)
    gains = [*_output_gains(encoder.model.weights)]
    with reporter.task("calibrating keys and values, 1 of 2", len(texts), "chunks") as advance:
        for text, state in read_states(encoder, texts, "int8"):
            probes.append(probe := Probe(encoder, text, state, GAP))
            moments.add(probe.chunk.parts)
            sensitivity = sensitivity + _sensitivity(probe, gains, moments.frequencies)
            advance(1)
    profile = moments.profile({"kv": sensitivity})
    layers, heads = moments.shape
    by_layer = profile.bases["kv"].importance.reshape(2, layers, -1).sum((0, 2))
    # Until the trial says more, every layer counts alike.
    profile = profile.scaled(1 / np.tile(by_layer + TINY, 2).repeat(heads)[:, None])
    return profile.scaled(_costs(profile, probes, reporter).repeat(heads)[:, None])


def _with_prose(encoder: ChunkEncoder, sample: Sequence[str]) -> list[str]:
    """Half are the package's own. Rows of a table alone would leave no bits for later prose."""
    limit, count = encoder.settings.chunk_tokens, encoder.model.tokenizer.count
    chunks = (text[a:b] for text in sample_documents() for a, b in chunk_spans(text, limit, count))
    return [text for own in (chunks, sample) for text in nlargest(SAMPLE_CHUNKS // 2, own, key=len)]


def _costs(profile: KVProfile, probes: Sequence[Probe], reporter: Reporter) -> Floats:
    """Of keys and of values, by layer: what coding them loses, over what `profile` expects."""
    importance, layers = profile.bases["kv"].importance, profile.shape[0]
    trial_bytes = round(TRIAL_BITS * TRIAL_TOKENS * importance.size / 8)
    trial = KVCodec.allocated(profile, 0, trial_bytes, TRIAL_TOKENS)
    nothing = KVCodec.allocated(profile, 0, 0)
    bands = np.arange(layers) * min(BANDS, layers) // layers
    groups = np.stack([bands, bands + bands[-1] + 1])  # (keys and values, layers)
    lost, whole = np.zeros(groups.max() + 1), TINY
    with reporter.task("calibrating keys and values, 2 of 2", len(probes), "chunks") as advance:
        for probe in probes:
            exact = probe.chunk.parts
            coded, blank = (codec.decode(codec.encode(exact)) for codec in (trial, nothing))
            for group in range(len(lost)):
                lost[group] += _loss(probe, _partly(exact, coded, groups == group))
            whole += _loss(probe, blank)
            advance(1)
    expected = (importance * lost_at(trial.bits["kv"])).reshape(groups.size, -1).sum(1)
    costs = lost / whole / (np.bincount(groups.ravel(), expected) + TINY)
    return costs.clip(MIN_COST * costs.mean())[groups].astype(np.float32)


def _output_gains(weights: Weights) -> Iterator[Floats]:
    """Of each layer, o_projᵀ·o_proj by head: (kv_heads, heads of each, head_dim, head_dim)."""
    sizes = weights.config.attention
    assert sizes
    for layer in weights.config.attention_layers:
        name = "attention" if weights.config.blocks[layer].attention else "mixer"
        out = weights[f"backbone.layers.{layer}.{name}.o_proj.weight"]
        by_head = out.T.reshape(sizes.kv_heads, -1, sizes.head_dim, len(out))
        yield by_head @ by_head.mT


def _sensitivity(probe: Probe, gains: Sequence[Floats], frequencies: Floats) -> Floats:
    """Of each head's keys, and then of its values: (2 · heads, head_dim, head_dim)."""
    engine, attended = probe.engine, probe.state.attended
    [end] = engine.read([probe.tokens], [probe.state])
    stream = cast(TransformerStream, engine.stream(probe.exact_copy()))
    asked = len(probe.tokens)
    asking = np.arange(asked)[::-ASKING_STRIDE]
    queries = stream.feed_querying(probe.tokens)[asking]
    positions = (attended.position + asking).astype(np.float32)
    layers, heads, _, head_dim = probe.chunk.parts["keys"].shape
    # (layers, kv_heads, heads of each, probe's tokens, head_dim)
    q = np.moveaxis(queries.reshape(len(asking), layers, heads, -1, head_dim), 0, 3)
    q = rotated(q, positions[:, None] * frequencies)
    keys, values = (
        np.concatenate([unpack_part(segment.parts, part) for segment in end.attended.runs], 2)
        for part in KV_PARTS
    )
    first, last = attended.tokens - probe.chunk.tokens, attended.tokens
    is_seen = np.arange(keys.shape[2]) <= last + asking[:, None]
    shares = softmax(np.where(is_seen, q @ keys[:, :, None].mT, -np.inf))

    found = np.empty((2, layers, heads, head_dim, head_dim), np.float32)
    for at, gain in enumerate(gains):
        squares = np.square(shares[at, ..., first:last])
        found[1, at] = (gain * squares.sum((-2, -1))[..., None, None]).sum(1)
        # A key's error moves the output towards its value, by its share times the query.
        apart = (
            values[at, :, None, None, first:last] - (shares[at] @ values[at, :, None])[..., None, :]
        )
        moves = np.sqrt(squares * np.vecdot(apart @ gain[:, :, None], apart).clip(0))
        gradients = unrotated(moves[..., None] * q[at, ..., None, :], frequencies)
        gradients = gradients.reshape(heads, -1, head_dim)
        found[0, at] = gradients.mT @ gradients
    return found.reshape(-1, head_dim, head_dim)


def _partly(exact: Packed, coded: Packed, is_coded: NDArray[np.bool_]) -> Packed:
    """`is_coded` is (keys and values, layers)."""
    return {
        name: np.where(layers[:, None, None, None], coded[name], exact[name])
        for part, layers in zip(KV_PARTS, is_coded, strict=True)
        for name in (part, f"{part}_scale")
    }


def _loss(probe: Probe, chunk: Packed) -> float:
    recurrent, (segments, position) = probe.exact_copy()
    return probe.loss(State(recurrent, KVCache((*segments[:-1], segment_in(chunk)), position)))
