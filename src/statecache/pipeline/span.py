"""Decoding that can only quote the retrieved chunks."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from statecache.model.state import Floats
from statecache.model.tokenizer import Tokenizer
from statecache.pipeline.generate import Place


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
        self._live: list[tuple[int, int]] = []  # (text, first token) of each quotation that fits

    def choose(self, logprobs: Floats) -> tuple[int | None, float]:
        followers = self._followers() if self._length else self._best_opening(logprobs)
        token = max(followers, key=logprobs.__getitem__, default=None)
        whole = [(t, at) for t, at in self._live if self._is_boundary(t, at + self._length)]
        ending = float(np.logaddexp.reduce(logprobs[self._endings], initial=-np.inf))
        if token is None or (whole and ending >= logprobs[token]):
            self._live = whole
            return None, ending
        self._live, self._length = followers[token], self._length + 1
        return token, float(logprobs[token])

    def foresee(self, most: int) -> list[int]:
        rests = (self._tokens[text][first + self._length :][:most] for text, first in self._live)
        ahead = []
        for column in zip(*rests, strict=False):
            if len(set(column)) > 1:
                break
            ahead.append(column[0])
        return ahead

    def answer(self) -> str:
        if not self._live:
            return ""
        text, start, end = self._place(*self._live[0])
        return self._texts[text][start:end]

    def places(self) -> list[Place]:
        return [self._place(text, first) for text, first in self._live]

    def _best_opening(self, logprobs: Floats) -> dict[int, list[tuple[int, int]]]:
        """Tries the likeliest tokens first, as finding where every word starts is slow."""
        scores = logprobs.copy()
        for token, penalty in self._first_token_penalties.items():
            scores[token] -= penalty
        ids = np.array([token for tokens in self._tokens for token in tokens], np.intp)
        for token in dict.fromkeys(ids[np.argsort(-scores[ids], kind="stable")].tolist()):
            openings = [
                (text, at)
                for text, tokens in enumerate(self._tokens)
                if token in tokens
                for at, other in enumerate(tokens)
                if other == token and self._can_open(text, at)
            ]
            if openings:
                return {token: openings}
        return {}

    def _followers(self) -> dict[int, list[tuple[int, int]]]:
        followers: dict[int, list[tuple[int, int]]] = {}
        for text, first in self._live:
            if first + self._length < len(tokens := self._tokens[text]):
                followers.setdefault(tokens[first + self._length], []).append((text, first))
        return followers

    def _place(self, text: int, first: int) -> Place:
        spans = self._spans(text)
        start, end = spans[first][0], spans[first + self._length - 1][1]
        quoted = self._texts[text][start:end]
        start += len(quoted) - len(quoted.lstrip())
        return Place(text, start, start + len(quoted.strip()))

    def _can_open(self, text: int, at: int) -> bool:
        start, end = self._spans(text)[at]
        return bool(self._texts[text][start:end].strip()) and self._is_boundary(text, at)

    def _is_boundary(self, text: int, at: int) -> bool:
        """Whether a quotation may start or end just before token `at`."""
        spans, characters = self._spans(text), self._texts[text]
        if at in (0, len(spans)):
            return True
        cut = spans[at - 1][1]
        if cut > spans[at][0] and not characters[cut - 1].isspace():  # bytes of one character
            return False
        pair = characters[cut - 1 : cut + 1]
        return not pair.isalnum() or unicodedata.east_asian_width(pair[0]) == "W"
