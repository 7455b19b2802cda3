"""Continuous batching: the tokens that several streams are waiting to feed share a forward pass."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from statecache.arrays import Floats
from statecache.kernels.compiled import PASS_TOKENS, LanguageModel
from statecache.kernels.plain import Stored


class StoredSegment(NamedTuple):
    keys: Stored
    values: Stored
    bias: float
    biases: Floats  # (heads, tokens) if each has its own as well, and else empty
    slots: NDArray[np.int64]  # for each head of the model, its place in the segment or -1


class Piece(NamedTuple):
    """For a kind of memory that the model lacks, all sizes are 0 but the room for new keys."""

    tokens: NDArray[np.int64]  # at most PASS_TOKENS
    ssm: Floats
    conv: Floats
    new_ssm: Floats  # this and the next may be the two above
    new_conv: Floats
    log_decay: Floats  # added to
    segments: Sequence[StoredSegment]
    keys: Floats  # of the stream's own tokens, with room for these
    values: Floats
    kept: int  # how many those hold so far
    position: int
    logits: Floats  # (last, vocab_size), filled for the last tokens
    summary: Floats  # (d_model,), filled with the very last one's residual
    queries: Floats  # (tokens or 0, layers, heads, head_dim), filled


@dataclass(eq=False)
class _Request:
    piece: Piece
    is_done: bool = False
    error: Exception | None = None


class Passes:
    """A piece's result is the same to the bit, whichever others share its pass."""

    def __init__(self, model: LanguageModel) -> None:
        self._model, self._lock = model, threading.Lock()
        self._waiting: list[_Request] = []

    def read(self, piece: Piece, pause: Callable[[], None]) -> None:
        """While `pause` lasts, other threads may add their pieces, or run this one with theirs."""
        request = _Request(piece)
        with self._lock:
            self._waiting.append(request)
        try:
            pause()
            with self._lock:
                if not request.is_done:
                    self._run(self._batch_with(request))
        finally:
            with self._lock:
                self._waiting.remove(request)
        if request.error:
            raise request.error

    def _batch_with(self, first: _Request) -> list[_Request]:
        batch, room = [first], PASS_TOKENS - len(first.piece.tokens)
        for other in self._waiting:
            if not (other.is_done or other is first) and len(other.piece.tokens) <= room:
                batch.append(other)
                room -= len(other.piece.tokens)
        return batch

    def _run(self, batch: Sequence[_Request]) -> None:
        try:
            self._model.forward([request.piece for request in batch])
        except (TypeError, ValueError) as error:  # raised before anything is read
            if len(batch) == 1:
                batch[0].error = error
            else:
                for request in batch:
                    self._run([request])
        for request in batch:
            request.is_done = True
