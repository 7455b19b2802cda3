"""Decoding, greedy or sampled, and streaming the text as it comes."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from statecache.arrays import Floats, log_softmax
from statecache.engine.interface import Stream
from statecache.model.tokenizer import Tokenizer

# On a CPU a step is bound by memory bandwidth, so a few more tokens cost almost nothing.
LOOKAHEAD = 3


class Place(NamedTuple):
    """Characters of one of the texts."""

    text: int
    start: int
    end: int


class Decoder(Protocol):
    def choose(self, scores: Floats) -> tuple[int | None, Sequence[int]]:
        """The best next token, or None to end; and the tokens that count as that choice."""

    def forced_tokens(self, limit: int) -> list[int]:
        """Tokens that must come next, unless the answer ends."""

    def answer(self) -> str:
        """The answer so far."""

    def places(self) -> list[Place]:
        """Where the answer stands in the texts, if it is a quotation."""


class Generated(NamedTuple):
    tokens: list[int]
    logprob: float  # of this exact answer


def sampler(temperature: float, seed: int | None) -> Callable[[Floats], Floats] | None:
    """Gumbel-max sampling: after adding the noise, the argmax of any subset is a sample of it."""
    if not temperature:
        return None
    rng = np.random.default_rng(seed)
    return lambda logprobs: logprobs + rng.gumbel(0, temperature, len(logprobs)).astype(np.float32)


def generate(
    stream: Stream,
    logprobs: Floats,
    decoder: Decoder,
    max_tokens: int,
    show: Callable[[str], None],
    lookahead: int = LOOKAHEAD,
    sample: Callable[[Floats], Floats] | None = None,
    allowed: Callable[[], list[int]] | None = None,
) -> Generated:
    """`logprobs` are those of the first token, which reading the question has given.

    `show` is given the answer so far after every choice. With `allowed`, the probability of a
    later token is taken among those that it names.
    """
    tokens: list[int] = []
    total, logits_ahead = 0.0, deque[Floats]()
    while True:
        token, alternatives = decoder.choose(sample(logprobs) if sample else logprobs)
        total += float(np.logaddexp.reduce(logprobs[list(alternatives)])) if alternatives else 0.0
        show(decoder.answer())
        tokens += [] if token is None else [token]
        if token is None or len(tokens) == max_tokens:
            return Generated(tokens, total)
        if not logits_ahead:
            fed = [token, *decoder.forced_tokens(lookahead)]
            logits_ahead.extend(stream.feed(fed, len(fed)))
        logits = logits_ahead.popleft()
        logprobs = (
            logits - np.logaddexp.reduce(logits[allowed()]) if allowed else log_softmax(logits)
        )


@dataclass
class FreeDecoder:
    """Ends at a control token, or where the answer reaches the text `stop`."""

    tokenizer: Tokenizer
    stop: str
    _tokens: list[int] = field(default_factory=list)

    def choose(self, scores: Floats) -> tuple[int | None, Sequence[int]]:
        if self.stop and self.stop in self._text():
            return None, ()
        token = int(scores[: self.tokenizer.size].argmax())  # rows past it are only padding
        if token in self.tokenizer.control_ids:
            return None, [token]
        self._tokens.append(token)
        return token, [token]

    def forced_tokens(self, limit: int) -> list[int]:
        return []

    def answer(self) -> str:
        return (self._text().partition(self.stop)[0] if self.stop else self._text()).rstrip()

    def places(self) -> list[Place]:
        return []

    def _text(self) -> str:
        return self.tokenizer.decode(self._tokens).lstrip()


class TextStreamer:
    def __init__(self, stop: str, emit: Callable[[str], None] | None) -> None:
        self._stop, self._emit, self._emitted = stop, emit, ""

    def grow(self, so_far: str) -> None:
        """Holds back what may be the first bytes of a character, or the beginning of `stop`."""
        so_far = so_far.rstrip("\ufffd")
        begun = (n for n in range(len(self._stop) - 1, 0, -1) if so_far.endswith(self._stop[:n]))
        self.finish(so_far[: len(so_far) - next(begun, 0)].rstrip())

    def finish(self, text: str) -> None:
        if self._emit and len(text) > len(self._emitted) and text.startswith(self._emitted):
            self._emit(text.removeprefix(self._emitted))
            self._emitted = text
