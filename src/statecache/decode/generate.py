"""Decoding, greedy or sampled, and streaming the text as it comes."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from statecache.arrays import Floats, log_softmax
from statecache.engine.interface import Stream
from statecache.model.tokenizer import Tokenizer

# On a CPU a step waits for the weights, so a few more tokens ride along almost for nothing.
LOOKAHEAD = 3


class Place(NamedTuple):
    """Characters of one of the texts."""

    text: int
    start: int
    end: int


class Decoder(Protocol):
    def choose(self, scores: Floats) -> tuple[int | None, Sequence[int]]:
        """The best next token, or None to end the answer; and the tokens that stand for that."""

    def foresee(self, most: int) -> list[int]:
        """Tokens that must come next, unless the answer ends."""

    def answer(self) -> str:
        """The answer so far."""

    def places(self) -> list[Place]:
        """Where the answer stands in the texts, if it is a quotation."""


class Generated(NamedTuple):
    tokens: list[int]
    logprob: float  # of this very answer


def sampler(temperature: float, seed: int | None) -> Callable[[Floats], Floats] | None:
    """With Gumbel noise added, the best of any tokens is a fair draw from among them."""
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
        token, meant = decoder.choose(sample(logprobs) if sample else logprobs)
        total += float(np.logaddexp.reduce(logprobs[list(meant)])) if meant else 0.0
        show(decoder.answer())
        tokens += [] if token is None else [token]
        if token is None or len(tokens) == max_tokens:
            return Generated(tokens, total)
        if not logits_ahead:
            fed = [token, *decoder.foresee(lookahead)]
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

    def foresee(self, most: int) -> list[int]:
        return []

    def answer(self) -> str:
        return (self._text().partition(self.stop)[0] if self.stop else self._text()).rstrip()

    def places(self) -> list[Place]:
        return []

    def _text(self) -> str:
        return self.tokenizer.decode(self._tokens).lstrip()


class TextStreamer:
    def __init__(self, stop: str, give: Callable[[str], None] | None) -> None:
        self._stop, self._give, self._given = stop, give, ""

    def grow(self, so_far: str) -> None:
        """Holds back what may be the first bytes of a character, or the beginning of `stop`."""
        so_far = so_far.rstrip("\ufffd")
        begun = (n for n in range(len(self._stop) - 1, 0, -1) if so_far.endswith(self._stop[:n]))
        self.finish(so_far[: len(so_far) - next(begun, 0)].rstrip())

    def finish(self, text: str) -> None:
        if self._give and len(text) > len(self._given) and text.startswith(self._given):
            self._give(text.removeprefix(self._given))
            self._given = text
