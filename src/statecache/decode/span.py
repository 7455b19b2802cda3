"""Constrained decoding: an answer is a span of the retrieved chunks, in whole words."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain

import numpy as np

from statecache.arrays import Floats
from statecache.decode.generate import Place
from statecache.model.tokenizer import Tokenizer

Start = tuple[int, int]  # a text, and a token in it


class Quotable:
    """The spans of some texts. A span is a `length` in tokens, and the `starts` where they occur.

    Some starts may lie inside a word. Checking that means tokenising a text again, so it is done
    lazily.
    """

    def __init__(self, tokenizer: Tokenizer, stop: str, texts: Sequence[str]) -> None:
        self.texts, self.tokens = texts, tokenizer.encode_all(texts)
        self.end_tokens = sorted(
            {*tokenizer.control_ids, *tokenizer.encode(stop, follows=True)[:1]}
        )
        self._spans = cache(lambda text: tokenizer.encode_with_spans(texts[text])[1])

    def first_tokens(self, scores: Floats) -> Iterator[tuple[int, list[Start]]]:
        """Each token of the texts with its places, the likeliest first."""
        ids = np.fromiter(chain(*self.tokens), np.intp)
        firsts = np.cumsum([0, *map(len, self.tokens)])
        distinct = np.flatnonzero(np.bincount(ids))  # np.unique would import numpy.ma, slowly
        for token in distinct[np.argsort(-scores[distinct], kind="stable")].tolist():
            found = np.flatnonzero(ids == token)
            texts = np.searchsorted(firsts, found, side="right") - 1
            yield token, list(zip(texts.tolist(), (found - firsts[texts]).tolist(), strict=True))

    def token_priors(self, priors: Sequence[float], vocabulary: int) -> Floats:
        """For every token, the prior of the best text that holds it; or else 0."""
        best = np.zeros(vocabulary, np.float32)
        for text in np.argsort(priors):
            best[self.tokens[text]] = priors[text]
        return best

    def followers(self, starts: Sequence[Start], length: int) -> dict[int, list[Start]]:
        """Each token that can come next, with the starts that it leaves."""
        followers: dict[int, list[Start]] = {}
        for text, first in starts:
            if first + length < len(tokens := self.tokens[text]):
                followers.setdefault(tokens[first + length], []).append((text, first))
        return followers

    def forced_tokens(self, starts: Sequence[Start], length: int, limit: int) -> list[int]:
        """Tokens that must come next, unless the quotation ends."""
        rests = (self.tokens[text][first + length :][:limit] for text, first in starts)
        ahead = []
        for column in zip(*rests, strict=False):
            if len(set(column)) > 1:
                break
            ahead.append(column[0])
        return ahead

    def word_starts(self, starts: Sequence[Start]) -> Iterator[Start]:
        """The starts that lie at the beginning of a word."""
        for text, first in starts:
            start, end = self._spans(text)[first]
            if self.texts[text][start:end].strip() and self._is_boundary(text, first):
                yield text, first

    def whole_words(self, starts: Sequence[Start], length: int) -> list[Start]:
        """The starts whose span both begins and ends at a word boundary."""
        return [
            (t, first)
            for t, first in self.word_starts(starts)
            if self._is_boundary(t, first + length)
        ]

    def end_score(self, scores: Floats) -> float:
        return float(np.logaddexp.reduce(scores[self.end_tokens], initial=-np.inf))

    def place(self, start: Start, length: int) -> Place:
        text, first = start
        spans = self._spans(text)
        begin, end = spans[first][0], spans[first + length - 1][1]
        quoted = self.texts[text][begin:end]
        begin += len(quoted) - len(quoted.lstrip())
        return Place(text, begin, begin + len(quoted.strip()))

    def text_at(self, place: Place) -> str:
        return self.texts[place.text][place.start : place.end]

    def _is_boundary(self, text: int, at: int) -> bool:
        """Whether a quotation may start or end before the token `at`."""
        spans, characters = self._spans(text), self.texts[text]
        if at in (0, len(spans)):
            return True
        cut = spans[at - 1][1]
        if cut > spans[at][0] and not characters[cut - 1].isspace():  # bytes of one character
            return False
        pair = characters[cut - 1 : cut + 1]
        return not pair.isalnum() or unicodedata.east_asian_width(pair[0]) == "W"


def echo_penalties(tokenizer: Tokenizer, question: str, penalty: float) -> dict[int, float]:
    """For the first token of each word of `question`: a small model likes to quote those back."""
    words = re.findall(r"\w+", question) if penalty else []
    forms = {form for word in words for form in (word, word.lower(), word.capitalize())}
    return {token: penalty for form in forms for token in tokenizer.encode(f" {form}")[:1]}


def penalised(scores: Floats, penalties: Mapping[int, float]) -> Floats:
    scores = scores.copy()
    scores[list(penalties)] -= list(penalties.values())
    return scores


class SpanDecoder:
    """Follows the texts' own tokens, from the start of a word to the end of one."""

    def __init__(
        self, quotable: Quotable, first_token_penalties: Mapping[int, float] | None = None
    ) -> None:
        self._quotable, self._first_token_penalties = quotable, first_token_penalties or {}
        self._length = 0
        self._live: list[Start] = []

    def choose(self, scores: Floats) -> tuple[int | None, Sequence[int]]:
        quotable = self._quotable
        valid = (option for option in self._options(scores) if any(quotable.word_starts(option[1])))
        token, live = next(valid, (None, []))
        if token is None or quotable.end_score(scores) >= scores[token]:
            whole = quotable.whole_words(self._live, self._length)
            if whole or token is None:
                self._live = whole
                return None, quotable.end_tokens
        self._live, self._length = live, self._length + 1
        return token, [token]

    def allowed(self) -> list[int]:
        return [*{*self._quotable.followers(self._live, self._length), *self._quotable.end_tokens}]

    def forced_tokens(self, limit: int) -> list[int]:
        return self._quotable.forced_tokens(self._live, self._length, limit)

    def answer(self) -> str:
        places = (
            self._quotable.place(s, self._length) for s in self._quotable.word_starts(self._live)
        )
        return next(map(self._quotable.text_at, places), "")

    def places(self) -> list[Place]:
        return [
            self._quotable.place(s, self._length) for s in self._quotable.word_starts(self._live)
        ]

    def _options(self, scores: Floats) -> Iterable[tuple[int, list[Start]]]:
        """The tokens that may come next, the likeliest first."""
        if not self._length:
            return self._quotable.first_tokens(penalised(scores, self._first_token_penalties))
        followers = self._quotable.followers(self._live, self._length)
        return sorted(followers.items(), key=lambda option: -scores[option[0]])
