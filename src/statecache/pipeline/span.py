"""Decoding that can only quote the retrieved chunks."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import chain

import numpy as np

from statecache.model.state import Floats
from statecache.model.tokenizer import Tokenizer
from statecache.pipeline.generate import Place

Start = tuple[int, int]  # a text, and a token in it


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
        self._tokens = tokenizer.encode_all(texts)
        self._spans = cache(lambda text: tokenizer.encode_with_spans(texts[text])[1])
        self._endings = sorted({*tokenizer.control_ids, *tokenizer.encode(stop)[:1]})
        self._length = 0
        # Each quotation that fits the tokens so far. Some may start inside a word: finding that out
        # means tokenising a text again, so it waits until it matters.
        self._live: list[Start] = []

    def choose(self, scores: Floats) -> tuple[int | None, Sequence[int]]:
        options = self._continuations(scores) if self._length else self._openings(scores)
        token, live = next((o for o in options if any(self._sound(o[1]))), (None, []))
        ending = float(np.logaddexp.reduce(scores[self._endings], initial=-np.inf))
        if token is None or ending >= scores[token]:
            whole = [s for s in self._sound(self._live) if self._is_boundary(*s, self._length)]
            if whole or token is None:
                self._live = whole
                return None, self._endings
        self._live, self._length = live, self._length + 1
        return token, [token]

    def foresee(self, most: int) -> list[int]:
        rests = (self._tokens[text][first + self._length :][:most] for text, first in self._live)
        ahead = []
        for column in zip(*rests, strict=False):
            if len(set(column)) > 1:
                break
            ahead.append(column[0])
        return ahead

    def answer(self) -> str:
        places = (self._place(*start) for start in self._sound(self._live))
        return next((self._texts[text][start:end] for text, start, end in places), "")

    def places(self) -> list[Place]:
        return [self._place(*start) for start in self._sound(self._live)]

    def _openings(self, scores: Floats) -> Iterator[tuple[int, list[Start]]]:
        """Each token of the texts with its places, the likeliest first."""
        scores = scores.copy()
        for token, penalty in self._first_token_penalties.items():
            scores[token] -= penalty
        ids = np.fromiter(chain(*self._tokens), np.intp)
        firsts = np.cumsum([0, *map(len, self._tokens)])
        distinct = np.flatnonzero(np.bincount(ids))  # np.unique would import numpy.ma, slowly
        for token in distinct[np.argsort(-scores[distinct], kind="stable")].tolist():
            found = np.flatnonzero(ids == token)
            texts = np.searchsorted(firsts, found, side="right") - 1
            yield token, list(zip(texts.tolist(), (found - firsts[texts]).tolist(), strict=True))

    def _continuations(self, scores: Floats) -> Iterator[tuple[int, list[Start]]]:
        """The same for the tokens that follow a live quotation."""
        followers: dict[int, list[Start]] = {}
        for text, first in self._live:
            if first + self._length < len(tokens := self._tokens[text]):
                followers.setdefault(tokens[first + self._length], []).append((text, first))
        return iter(sorted(followers.items(), key=lambda option: -scores[option[0]]))

    def _sound(self, starts: list[Start]) -> Iterator[Start]:
        """Those where a word begins."""
        for text, first in starts:
            start, end = self._spans(text)[first]
            if self._texts[text][start:end].strip() and self._is_boundary(text, first):
                yield text, first

    def _place(self, text: int, first: int) -> Place:
        spans = self._spans(text)
        start, end = spans[first][0], spans[first + self._length - 1][1]
        quoted = self._texts[text][start:end]
        start += len(quoted) - len(quoted.lstrip())
        return Place(text, start, start + len(quoted.strip()))

    def _is_boundary(self, text: int, first: int, length: int = 0) -> bool:
        """Whether a quotation may start or end `length` tokens on from `first`."""
        at = first + length
        spans, characters = self._spans(text), self._texts[text]
        if at in (0, len(spans)):
            return True
        cut = spans[at - 1][1]
        if cut > spans[at][0] and not characters[cut - 1].isspace():  # bytes of one character
            return False
        pair = characters[cut - 1 : cut + 1]
        return not pair.isalnum() or unicodedata.east_asian_width(pair[0]) == "W"
