"""Greedy decoding: of any text, or only of a quotation from the retrieved chunks."""

import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from statecache.engine.interface import Stream
from statecache.model.state import Floats
from statecache.model.tokenizer import Tokenizer


class Place(NamedTuple):
    """Characters of one of the texts."""

    text: int
    start: int
    end: int


class Decoder(Protocol):
    def choose(self, logprobs: Floats) -> tuple[int | None, float]:
        """The next token, or None to end the answer; and the log-probability of that choice."""

    def answer(self) -> str:
        """The answer so far."""

    def places(self) -> list[Place]:
        """Where the answer stands in the texts, if it is a quotation."""


class Generated(NamedTuple):
    tokens: int
    confidence: float  # the probability of this very answer, with no constraint on the model


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def generate(
    stream: Stream,
    logprobs: Floats,
    decoder: Decoder,
    max_tokens: int,
    show: Callable[[str], None],
) -> Generated:
    """`logprobs` are those of the first token, which reading the question has given.

    `show` is given the answer so far after every choice.
    """
    total = 0.0
    for count in range(max_tokens):
        token, logprob = decoder.choose(logprobs)
        total += logprob
        show(decoder.answer())
        if token is None:
            return Generated(count, math.exp(total))
        if count + 1 < max_tokens:
            logprobs = log_softmax(stream.feed([token])[0])
    return Generated(max_tokens, math.exp(total))


@dataclass
class FreeDecoder:
    """Ends at a control token, or where the answer reaches the text `stop`."""

    tokenizer: Tokenizer
    stop: str
    _tokens: list[int] = field(default_factory=list)

    def choose(self, logprobs: Floats) -> tuple[int | None, float]:
        if self.stop and self.stop in self._text():
            return None, 0.0
        token = int(logprobs[: self.tokenizer.size].argmax())  # rows past it are only padding
        if token in self.tokenizer.control_ids:
            return None, float(logprobs[token])
        self._tokens.append(token)
        return token, float(logprobs[token])

    def answer(self) -> str:
        return (self._text().partition(self.stop)[0] if self.stop else self._text()).rstrip()

    def places(self) -> list[Place]:
        return []

    def _text(self) -> str:
        return self.tokenizer.decode(self._tokens).lstrip()


def echo_penalties(tokenizer: Tokenizer, question: str, penalty: float) -> dict[int, float]:
    """For the first token of each word of `question`: a small model likes to quote those back."""
    words = re.findall(r"\w+", question) if penalty else []
    forms = {form for word in words for form in (word, word.lower(), word.capitalize())}
    return {token: penalty for form in forms for token in tokenizer.encode(f" {form}")[:1]}


class SpanDecoder:
    """Follows the texts' own tokens, from the start of a word to the end of one."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: str,
        texts: Sequence[str],
        first_token_penalties: Mapping[int, float] | None = None,
    ) -> None:
        self._texts, self._first_token_penalties = texts, first_token_penalties or {}
        encoded = [tokenizer.encode_with_spans(text) for text in texts]
        self._tokens = [tokens for tokens, _ in encoded]
        self._spans = [spans for _, spans in encoded]
        self._endings = sorted({*tokenizer.control_ids, *tokenizer.encode(stop)[:1]})
        self._length = 0
        # (text, first token) of every quotation that the tokens chosen so far still fit
        self._live = [
            (text, at)
            for text, spans in enumerate(self._spans)
            for at, (start, end) in enumerate(spans)
            if texts[text][start:end].strip() and self._is_boundary(text, at)
        ]

    def choose(self, logprobs: Floats) -> tuple[int | None, float]:
        followers: dict[int, list[tuple[int, int]]] = {}
        for text, first in self._live:
            if first + self._length < len(tokens := self._tokens[text]):
                followers.setdefault(tokens[first + self._length], []).append((text, first))
        penalties = {} if self._length else self._first_token_penalties
        token = max(followers, key=lambda id: logprobs[id] - penalties.get(id, 0), default=None)
        whole = [
            (t, first) for t, first in self._live if self._is_boundary(t, first + self._length)
        ]
        ending = float(np.logaddexp.reduce(logprobs[self._endings], initial=-np.inf))
        if token is None or (self._length and whole and ending >= logprobs[token]):
            self._live = whole
            return None, ending
        self._live, self._length = followers[token], self._length + 1
        return token, float(logprobs[token])

    def answer(self) -> str:
        if not self._live:
            return ""
        text, start, end = self._place(*self._live[0])
        return self._texts[text][start:end]

    def places(self) -> list[Place]:
        return [self._place(text, first) for text, first in self._live]

    def _place(self, text: int, first: int) -> Place:
        start, end = self._spans[text][first][0], self._spans[text][first + self._length - 1][1]
        quoted = self._texts[text][start:end]
        start += len(quoted) - len(quoted.lstrip())
        return Place(text, start, start + len(quoted.strip()))

    def _is_boundary(self, text: int, at: int) -> bool:
        """Whether a quotation may start or end just before token `at`."""
        spans, characters = self._spans[text], self._texts[text]
        if at in (0, len(spans)):
            return True
        cut = spans[at - 1][1]
        if cut > spans[at][0] and not characters[cut - 1].isspace():  # bytes of one character
            return False
        pair = characters[cut - 1 : cut + 1]
        return not pair.isalnum() or unicodedata.east_asian_width(pair[0]) == "W"
