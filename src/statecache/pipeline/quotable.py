"""The retrieved chunks as runs of tokens: where a quotation may start, go on and end."""

import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain

import numpy as np

from statecache.arrays import Floats
from statecache.model.tokenizer import Tokenizer
from statecache.pipeline.generate import Place

Start = tuple[int, int]  # a text, and a token in it


class Quotable:
    """A quotation is known by its `starts`, the places where its tokens stand, and its `length`.

    Some starts may lie inside a word. Finding that out means tokenising a text again, so it waits
    until it matters.
    """

    def __init__(self, tokenizer: Tokenizer, stop: str, texts: Sequence[str]) -> None:
        self.texts, self.tokens = texts, tokenizer.encode_all(texts)
        self.endings = sorted({*tokenizer.control_ids, *tokenizer.encode(stop, follows=True)[:1]})
        self._spans = cache(lambda text: tokenizer.encode_with_spans(texts[text])[1])

    def openings(self, scores: Floats) -> Iterator[tuple[int, list[Start]]]:
        """Each token of the texts with its places, the likeliest first."""
        ids = np.fromiter(chain(*self.tokens), np.intp)
        firsts = np.cumsum([0, *map(len, self.tokens)])
        distinct = np.flatnonzero(np.bincount(ids))  # np.unique would import numpy.ma, slowly
        for token in distinct[np.argsort(-scores[distinct], kind="stable")].tolist():
            found = np.flatnonzero(ids == token)
            texts = np.searchsorted(firsts, found, side="right") - 1
            yield token, list(zip(texts.tolist(), (found - firsts[texts]).tolist(), strict=True))

    def best_of(self, priors: Sequence[float], vocabulary: int) -> Floats:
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

    def ahead(self, starts: Sequence[Start], length: int, most: int) -> list[int]:
        """Tokens that must come next, unless the quotation ends."""
        rests = (self.tokens[text][first + length :][:most] for text, first in starts)
        ahead = []
        for column in zip(*rests, strict=False):
            if len(set(column)) > 1:
                break
            ahead.append(column[0])
        return ahead

    def sound(self, starts: Sequence[Start]) -> Iterator[Start]:
        """Those where a word begins."""
        for text, first in starts:
            start, end = self._spans(text)[first]
            if self.texts[text][start:end].strip() and self._is_boundary(text, first):
                yield text, first

    def whole(self, starts: Sequence[Start], length: int) -> list[Start]:
        """Those where a word ends, too."""
        return [
            (t, first) for t, first in self.sound(starts) if self._is_boundary(t, first + length)
        ]

    def ending(self, scores: Floats) -> float:
        return float(np.logaddexp.reduce(scores[self.endings], initial=-np.inf))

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
