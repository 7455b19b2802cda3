"""The C++ model behind the engine interface."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from statecache.arrays import Floats, Tokens
from statecache.codec.packing import Codec, pack
from statecache.compose.mixing import Composed, add_up
from statecache.engine.interface import EncodedChunk
from statecache.engine.native.packing import LAYOUT_VERSION, cached_arrays, pack_weights
from statecache.engine.native.passes import Passes, Piece, StoredSegment
from statecache.kernels import for_compiled
from statecache.kernels.compiled import PASS_TOKENS, LanguageModel
from statecache.model.config import Config
from statecache.model.state import (
    KVCache,
    KVSegment,
    Recurrent,
    State,
    kv_shape,
    recurrent_shapes,
    require_room,
)
from statecache.model.weights import Weights

PRECISIONS = ("fp32", "int8")
SPARE_TOKENS = 64  # the least room for keys that a stream adds when it needs more

_NO_RECURRENT = Recurrent(*(np.empty((0,) * axes, np.float32) for axes in (4, 3, 2)))


class NativeEngine:
    backend = "native"

    def __init__(self, weights: Weights, precision: str, threads: int) -> None:
        if precision not in PRECISIONS:
            raise ValueError(f"the native engine has no precision {precision}")
        arrays = cached_arrays(
            packed_name(weights, precision), partial(pack_weights, weights, precision)
        )
        self.config, self._threads = weights.config, threads
        self.passes = Passes(LanguageModel(weights.config, arrays, threads))
        self.pause: Callable[[], None] = lambda: None

    def read(self, batch: Sequence[Tokens], starts: Sequence[State]) -> list[State]:
        return [self._read(*pair)[0] for pair in zip(batch, starts, strict=True)]

    def encode(
        self, chunks: Iterable[Tokens], start: State, codec: Codec
    ) -> Iterator[EncodedChunk]:
        # A dozen tokens already make arithmetic the limit, not the weights' trip from memory. So
        # chunks are read one by one, and none can affect another.
        for tokens in chunks:
            end, summary = self._read(tokens, start)
            yield EncodedChunk(pack(end, codec, self._threads), summary)

    def stream(self, start: State | Composed) -> "NativeStream":
        recurrent, attended = add_up(start, self._threads)
        recurrent = _in_layout(recurrent, "CAW")
        return NativeStream(self, recurrent, recurrent, attended, room=0)

    def resident(self, key: str) -> None:
        """The page cache keeps states as near as this engine could."""

    def _read(self, tokens: Tokens, start: State) -> tuple[State, Floats]:
        end = start.recurrent and Recurrent(
            *(np.empty(shape, np.float32) for shape in recurrent_shapes(self.config))
        )
        before = _in_layout(start.recurrent, "CA")
        stream = NativeStream(self, before, end or _NO_RECURRENT, start.attended, len(tokens))
        stream.feed(tokens, last=0)
        return State(end, stream.attended()), stream.summary()


class NativeStream:
    def __init__(
        self,
        engine: NativeEngine,
        before: Recurrent[Floats],
        after: Recurrent[Floats],
        earlier: KVCache,
        room: int,
    ) -> None:
        """It reads from `before` into `after`, which may be it, and has `room` for new keys."""
        self._engine, self._config = engine, engine.config
        self._before, self._after, self._earlier = before, after, earlier
        self._segments = [_stored_segment(segment, self._config) for segment in earlier.runs]
        self._own, self._fed = self._room_for(room), 0

    def feed(self, tokens: Tokens, last: int = 1) -> Floats:
        return self._feed(tokens, last, self._room_for_queries(0))

    def feed_querying(self, tokens: Tokens) -> Floats:
        self._feed(tokens, 0, queries := self._room_for_queries(len(tokens)))
        return queries

    def fork(self) -> "NativeStream":
        twin = copy.copy(self)
        twin._before = twin._after = Recurrent(*(part.copy() for part in self._before))
        twin._own = self._own_with_room(self._own.shape[-2])
        return twin

    def summary(self) -> Floats:
        return self._summary

    def attended(self) -> KVCache:
        if not self._config.attention:
            return self._earlier
        keys, values = self._own[..., : self._fed, :]
        segments = *self._earlier.runs, KVSegment({"keys": keys, "values": values})
        return KVCache(segments, self._earlier.position + self._fed)

    def _feed(self, tokens: Tokens, last: int, queries: Floats) -> Floats:
        ids = self._checked_ids(tokens)
        if not 0 <= last <= len(ids):
            raise ValueError(f"{len(ids)} tokens cannot give {last} rows of logits")
        require_room(self._config, self._earlier.tokens + self._fed + len(ids))
        if (needed := self._fed + len(ids)) > self._own.shape[-2]:
            self._own = self._own_with_room(needed + max(SPARE_TOKENS, needed // 4))
        logits = np.empty((last, self._config.vocab_size), np.float32)
        self._summary = np.empty(self._config.d_model, np.float32)
        first_wanted = len(ids) - last
        self._after.log_decay.fill(0)
        # Passes of equal length, as a short one would fetch all the weights for a few tokens.
        length = math.ceil(len(ids) / math.ceil(len(ids) / PASS_TOKENS))
        for first in range(0, len(ids), length):
            rows = slice(max(first - first_wanted, 0), max(first + length - first_wanted, 0))
            self._pass(ids[first : first + length], logits[rows], queries[first : first + length])
        return logits

    def _pass(self, ids: NDArray[np.int64], logits: Floats, queries: Floats) -> None:
        (ssm, conv, _), (keys, values) = self._before, self._own
        position = self._earlier.position + self._fed
        recurrent, attended = (ssm, conv, *self._after), (self._segments, keys, values, self._fed)
        piece = Piece(ids, *recurrent, *attended, position, logits, self._summary, queries)
        self._engine.passes.read(piece, self._engine.pause)
        self._before, self._fed = self._after, self._fed + len(ids)

    def _room_for(self, tokens: int) -> Floats:
        """For keys and values, one after the other."""
        shape = kv_shape(self._config, tokens) if self._config.attention else (0, 0, tokens, 0)
        return np.empty((2, *shape), np.float32)

    def _room_for_queries(self, tokens: int) -> Floats:
        layer, layers = self._config.attention, len(self._config.attention_layers)
        heads = (layer.heads, layer.head_dim) if layer else (0, 0)
        return np.empty((tokens, layers, *heads), np.float32)

    def _own_with_room(self, tokens: int) -> Floats:
        moved = self._room_for(tokens)
        moved[..., : self._fed, :] = self._own[..., : self._fed, :]
        return moved

    def _checked_ids(self, tokens: Tokens) -> NDArray[np.int64]:
        """Checks them all first, so that a bad one leaves the stream as it was."""
        if len(tokens) == 0:
            raise ValueError("there are no tokens to read")
        ids = np.asarray(tokens).astype(np.int64, casting="safe")
        if ids.min() < 0 or ids.max() >= self._config.vocab_size:
            raise ValueError(f"a token id is outside the vocabulary of {self._config.vocab_size}")
        return ids


def packed_name(weights: Weights, precision: str) -> str:
    """In the user's cache folder."""
    scheme = "int8-embeddings" if precision == "int8" and weights.is_unmixed else precision
    return f"packed/{weights.digest}-{scheme}-v{LAYOUT_VERSION}"


def _in_layout(memory: Recurrent[Floats] | None, flags: str) -> Recurrent[Floats]:
    """`memory` itself if its arrays have numpy's `flags`, else a copy that has them."""
    return Recurrent(*(np.require(it, None, list(flags)) for it in memory or _NO_RECURRENT))  # type: ignore[arg-type]


def _stored_segment(segment: KVSegment, config: Config) -> StoredSegment:
    slots = np.arange(math.prod(kv_shape(config, 0)[:2]))
    if segment.heads is not None:
        slots[:] = -1
        slots[[*segment.heads]] = np.arange(len(segment.heads))
    bias, biases = (
        (0.0, segment.bias) if isinstance(segment.bias, np.ndarray) else (segment.bias, [])
    )
    biases = np.ascontiguousarray(biases, np.float32)
    keys, values = (for_compiled(*segment.stored(part)) for part in ("keys", "values"))
    return StoredSegment(keys, values, bias, biases, slots)
