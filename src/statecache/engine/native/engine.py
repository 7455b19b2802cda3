"""The C++ model behind the engine interface."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from statecache.codec import packing as codecs
from statecache.compose.mixing import Mixture, add_up
from statecache.engine.interface import Reading, Tokens
from statecache.engine.native.mapping import cached_arrays
from statecache.engine.native.packing import LAYOUT_VERSION, pack
from statecache.kernels.compiled import PASS_TOKENS, Mamba2
from statecache.model.state import Floats, Recurrent, State, state_shapes
from statecache.model.weights import Weights

PRECISIONS = ("fp32", "int8")


class NativeEngine:
    backend = "native"

    def __init__(self, weights: Weights, precision: str, threads: int) -> None:
        if precision not in PRECISIONS:
            raise ValueError(f"the native engine has no precision {precision}")
        arrays = cached_arrays(packed_name(weights, precision), partial(pack, weights, precision))
        self.config, self._threads = weights.config, threads
        self._model = Mamba2(weights.config, arrays, threads)

    def read(self, batch: Sequence[Tokens], starts: Sequence[State]) -> list[State]:
        ends = [self._blank_state() for _ in batch]
        for tokens, start, end in zip(batch, starts, ends, strict=True):
            self.advance(tokens, _in_layout(start, "CA"), end, last=0)
        return ends

    def encode(
        self, chunks: Iterable[Tokens], start: State, codec: codecs.Codec
    ) -> Iterator[Reading]:
        # A dozen tokens already make arithmetic the limit, not the weights' trip from memory. So
        # chunks are read one by one, and none can affect another.
        start = _in_layout(start, "CA")
        for tokens in chunks:
            end = self._blank_state()
            _, summary = self.advance(tokens, start, end, last=0)
            yield Reading(codecs.pack(end, codec, self._threads), summary)

    def stream(self, start: State | Mixture) -> "NativeStream":
        return NativeStream(self, _in_layout(add_up(start, self._threads), "CAW"))

    def resident(self, key: str) -> None:
        """The page cache keeps states as near as this engine could."""

    def advance(self, tokens: Tokens, start: State, end: State, last: int) -> tuple[Floats, Floats]:
        """Read `tokens` from `start` into `end`, which may be it. Returns logits and summary."""
        ids = self._checked_ids(tokens)
        if not 0 <= last <= len(ids):
            raise ValueError(f"{len(ids)} tokens cannot give {last} rows of logits")
        logits = np.empty((last, self.config.vocab_size), np.float32)
        summary = np.empty(self.config.d_model, np.float32)
        first_wanted = len(ids) - last
        end.log_decay.fill(0)
        # Passes of equal length, as a short one would fetch all the weights for a few tokens.
        length = math.ceil(len(ids) / math.ceil(len(ids) / PASS_TOKENS))
        for first in range(0, len(ids), length):
            rows = slice(max(first - first_wanted, 0), max(first + length - first_wanted, 0))
            piece = ids[first : first + length]
            self._model.forward(piece, start.ssm, start.conv, *end, logits[rows], summary)
            start = end
        return logits, summary

    def _blank_state(self) -> State:
        return Recurrent(*(np.empty(shape, np.float32) for shape in state_shapes(self.config)))

    def _checked_ids(self, tokens: Tokens) -> NDArray[np.int64]:
        """Checks them all first, so that a bad one leaves a stream as it was."""
        if len(tokens) == 0:
            raise ValueError("there are no tokens to read")
        ids = np.asarray(tokens).astype(np.int64, casting="safe")
        if ids.min() < 0 or ids.max() >= self.config.vocab_size:
            raise ValueError(f"a token id is outside the vocabulary of {self.config.vocab_size}")
        return ids


class NativeStream:
    def __init__(self, engine: NativeEngine, state: State) -> None:
        self._engine, self._state = engine, state

    def feed(self, tokens: Tokens, last: int = 1) -> Floats:
        logits, self._summary = self._engine.advance(tokens, self._state, self._state, last)
        return logits

    def fork(self) -> "NativeStream":
        return NativeStream(self._engine, Recurrent(*(part.copy() for part in self._state)))

    def summary(self) -> Floats:
        return self._summary


def packed_name(weights: Weights, precision: str) -> str:
    """In the user's cache folder."""
    return f"packed/{weights.digest}-{precision}-v{LAYOUT_VERSION}"


def _in_layout(state: State, flags: str) -> State:
    """`state` itself if its arrays have numpy's `flags`, else a copy that has them."""
    return Recurrent(*(np.require(array, None, list(flags)) for array in state))  # type: ignore[arg-type]
