"""A reader's forward pass, made of two ordinary engines.

The frozen base reads text, and what it leaves is cut down to the hybrid memory: keys and values in
a few heads, Mamba-2 states in the rest. The adapted copy reads the question and writes the answer.
Each is loaded when first needed, so `encode` has only the one and `query` only the other.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from statecache.arrays import Floats, Tokens, rotated
from statecache.codec.packing import KV_PARTS, Codec, pack
from statecache.compose.head_states import as_tokens, chunk_state
from statecache.compose.mixing import Composed, add_up
from statecache.engine.interface import EncodedChunk, Transformer, TransformerStream
from statecache.kernels import attention_by_region
from statecache.model.reader import AdaptedWeights, ReaderParameters
from statecache.model.state import KVCache, KVSegment, Packed, Recurrent, State
from statecache.model.weights import Weights


class HybridEngine:
    def __init__(
        self,
        weights: Weights,
        reader: ReaderParameters,
        backend: str,
        threads: int,
        open_engine: Callable[[Weights], Transformer],
    ) -> None:
        assert weights.config.attention
        self._weights, self._reader, self._open_engine = weights, reader, open_engine
        self.backend, self.hybrid, self.layer = backend, reader.hybrid, weights.config.attention
        self.threads = threads
        self.pause: Callable[[], None] = lambda: None

    @cached_property
    def base(self) -> Transformer:
        return self._open(self._weights)

    @cached_property
    def adapted(self) -> Transformer:
        weights = self._weights
        return self._open(AdaptedWeights(weights.config, weights.folder, self._reader))

    def read(self, batch: Sequence[Tokens], starts: Sequence[State]) -> list[State]:
        """What is read from nothing is the prefix, which every head keeps."""
        ends = self.base.read(batch, [*map(self._as_keys, starts)])
        return [
            self._after(start, end.attended.runs[-1].parts) if start.attended.runs else end
            for start, end in zip(starts, ends, strict=True)
        ]

    def encode(
        self, chunks: Iterable[Tokens], start: State, codec: Codec
    ) -> Iterator[EncodedChunk]:
        for exact, summary in self.base.encode(chunks, self._as_keys(start), "fp32"):
            yield EncodedChunk(pack(self._after(start, exact), codec), summary)

    def stream(self, start: State | Composed) -> "HybridStream":
        state = add_up(start)
        return HybridStream(self, self.adapted.stream(self._as_keys(state)), state.attended)

    def resident(self, key: str) -> None:
        """The states are small, and are added up on the CPU."""

    def kept(self, part: Floats) -> Floats:
        """Of keys or values, those of the heads that keep them: (heads, tokens, head_dim)."""
        by_head = part.reshape(-1, *part.shape[2:])
        is_cut = len(by_head) == len(self.hybrid.kv_heads)
        return by_head if is_cut else by_head[[*self.hybrid.kv_heads]]

    def _open(self, weights: Weights) -> Transformer:
        engine = self._open_engine(weights)
        engine.pause = lambda: self.pause()
        return engine

    def _after(self, start: State, exact: Packed) -> State:
        """`exact` has the keys and values, in all heads, of tokens that were read from `start`."""
        segment = KVSegment({part: self.kept(exact[part])[None] for part in KV_PARTS})
        attended = KVCache(
            (*start.attended.runs, segment), start.attended.position + segment.tokens
        )
        if not (heads := [*self.hybrid.state_heads]):
            return State(None, attended)
        keys, values = (
            exact[p].reshape(-1, segment.tokens, self.layer.head_dim)[heads] for p in KV_PARTS
        )
        ssm, log_decay = chunk_state(self._reader.memory, keys, values)
        if start.recurrent:
            ssm += np.exp(log_decay)[:, None, None] * start.recurrent.ssm[0]
        no_conv = np.empty((1, 0, 0), np.float32)
        return State(Recurrent(ssm[None], no_conv, log_decay[None]), attended)

    def _as_keys(self, state: State) -> State:
        """As a plain transformer takes it (compose/head_states.py)."""
        heads, (segments, position) = self.hybrid.kv_heads, state.attended
        seen = [
            segment._replace(heads=heads)
            if segment.parts["keys"].shape[:2] == (1, len(heads))
            else segment
            for segment in segments
        ]
        if state.recurrent and state.recurrent.ssm.any():
            values, bias = as_tokens(state.recurrent.ssm, self._reader.memory.unit)
            angles = position * np.array(self.layer.frequencies, np.float32)
            keys = rotated(self._reader.W_C, angles)[None]
            seen.append(
                KVSegment({"keys": keys, "values": values}, bias[0], self.hybrid.state_heads)
            )
        return State(None, KVCache(tuple(seen), position))


class HybridStream:
    def __init__(self, engine: HybridEngine, stream: TransformerStream, earlier: KVCache) -> None:
        self._engine, self._stream = engine, stream
        self._segments, self._position = earlier

    def feed(self, tokens: Tokens, last: int = 1) -> Floats:
        logits = self._stream.feed(tokens, last)
        self._position += len(tokens)
        return logits

    def fork(self) -> "HybridStream":
        twin = copy.copy(self)
        twin._stream = self._stream.fork()
        return twin

    def summary(self) -> Floats:
        return self._stream.summary()

    def feed_attending(self, tokens: Tokens, owners: NDArray[np.int64], regions: int) -> Floats:
        """Read `tokens`, and return how they attend to the KV cache that it began with.

        The attention is (query heads, tokens, regions), in the heads that keep keys; `owners` has
        each cached token's region. It leaves out the segments' biases, so it says what the model
        finds and not what search did.
        """
        layer, kept = self._engine.layer, self._engine.kept
        queries = self._stream.feed_querying(tokens)
        positions = np.arange(self._position, self._position + len(tokens), dtype=np.float32)
        self._position += len(tokens)
        grouped = queries.reshape(len(tokens), -1, layer.heads // layer.kv_heads, layer.head_dim)
        asking = np.moveaxis(grouped[:, [*self._engine.hybrid.kv_heads]], 0, 2)
        asking = rotated(asking, positions[:, None] * np.array(layer.frequencies, np.float32))
        stored = (segment.stored("keys") for segment in self._segments)
        keys = [(kept(values), kept(scales)) for values, scales in stored]
        by_key_head = asking.reshape(len(asking), -1, layer.head_dim)
        attention = attention_by_region(by_key_head, keys, owners, regions, self._engine.threads)
        return attention.reshape(-1, len(tokens), regions)
