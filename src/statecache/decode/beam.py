"""Decoding that weighs many quotations, and answers with the one that they most agree on.

A model that is unsure spreads its probability over "1871", "May 1871" and "in May 1871". The
answer with the best expected overlap is then better than the likeliest one, and that overlap says
how far to trust it (minimum Bayes risk; Kumar and Byrne, 2004).
"""

import math
import re
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from statecache.arrays import Floats, log_softmax
from statecache.decode.generate import Place
from statecache.decode.span import Quotable, Start
from statecache.engine.interface import Stream

LOOKAHEAD = 5
REACH = 3.0  # nats below the likeliest quotation, where the search gives up
EXACTNESS = 0.2  # what being the very answer adds to an overlap of 1


class Quotation(NamedTuple):
    tokens: list[int]
    places: list[Place]
    logprob: float  # among the quotations that the texts allow


class _Branch(NamedTuple):
    logprob: float
    tokens: list[int]
    starts: list[Start]
    parent: Stream  # it has read all of the tokens but the last


class Beam:
    def __init__(
        self,
        quotable: Quotable,
        priors: Sequence[float],
        max_tokens: int,
        reach: float = REACH,
    ) -> None:
        """`priors` are added to the log-odds of quoting each text."""
        self._quotable, self._priors, self._max_tokens = quotable, priors, max_tokens
        self._reach = reach
        self._found: list[Quotation] = []
        self._floor = -math.inf

    def search(self, stream: Stream, logprobs: Floats, width: int) -> list[Quotation]:
        """From the `width` likeliest openings, by `logprobs`. `stream` is left as it was."""
        openings = self._quotable.openings(logprobs)
        sound = ((token, [*self._quotable.sound(starts)]) for token, starts in openings)
        best = islice((each for each in sound if each[1]), width)
        pending = [_Branch(float(logprobs[t]), [t], starts, stream) for t, starts in best][::-1]
        while pending:  # depth first, so that a good quotation soon raises the floor
            if (branch := pending.pop()).logprob >= self._floor:
                pending += self._follow(branch)
        return self._found

    def _follow(self, branch: _Branch) -> list[_Branch]:
        """Note every end until the texts part; return the ways on from there, the best last."""
        logprob, tokens, live, parent = branch
        quotable, stream, logits_ahead = self._quotable, parent.fork(), deque[Floats]()
        while len(tokens) < self._max_tokens:
            whole, followers = (
                quotable.whole(live, len(tokens)),
                quotable.followers(live, len(tokens)),
            )
            if whole:
                followers = {t: s for t, s in followers.items() if t not in quotable.endings}
            if not followers:
                live = whole or live
                break
            if not logits_ahead:
                fed = [tokens[-1], *quotable.ahead(live, len(tokens), LOOKAHEAD)]
                logits_ahead.extend(stream.feed(fed, len(fed)))
            logits = logits_ahead.popleft()
            odds = [logits[t] + self._prior(s) - self._prior(live) for t, s in followers.items()]
            ending = quotable.ending(logits) if whole else -math.inf
            *goes_on, ends = (logprob + log_softmax(np.array([*odds, ending]))).tolist()
            self._note(tokens, whole, ends)

            ways = [
                _Branch(chance, [*tokens, token], followers[token], stream)
                for chance, token in sorted(zip(goes_on, followers, strict=True))
            ]
            if len(ways) > 1 or ways[0].logprob < self._floor:  # nothing is read past a parting
                return ways
            logprob, tokens, live, _ = ways[0]
        self._note(tokens, live, logprob)
        return []

    def _prior(self, starts: Sequence[Start]) -> float:
        return max(self._priors[text] for text, _ in starts)

    def _note(self, tokens: list[int], starts: Sequence[Start], logprob: float) -> None:
        if starts:
            places = [self._quotable.place(start, len(tokens)) for start in starts]
            self._found.append(Quotation(tokens, places, logprob))
            self._floor = max(self._floor, logprob - self._reach)


def consensus(found: Sequence[Quotation], quotable: Quotable) -> tuple[Quotation, float]:
    """The best answer, and its expected F1 in words. What the search left out counts as wrong."""
    columns: dict[str, int] = {}
    rows = [
        [columns.setdefault(word, len(columns)) for word in _words(quotable.text_at(q.places[0]))]
        for q in found
    ]
    has_word = np.zeros((len(found), len(columns)))
    for line, row in zip(has_word, rows, strict=True):
        line[row] = 1
    sizes, chances = has_word.sum(1), np.exp([quotation.logprob for quotation in found])
    overlap = 2 * has_word @ has_word.T / (sizes[:, None] + sizes) @ chances
    best = int(np.argmax(overlap + EXACTNESS * chances))
    return found[best], min(float(overlap[best]), 1.0)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower()) or [text]
