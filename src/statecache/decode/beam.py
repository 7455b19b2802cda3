"""Beam search over quotations, and minimum Bayes risk decoding (Kumar and Byrne, 2004).

A model that is unsure spreads its probability over "1871", "May 1871" and "in May 1871". The
answer with the best expected overlap is then better than the likeliest one, and that overlap serves
as its confidence.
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
BEAM_THRESHOLD = 3.0  # a branch this many nats below the likeliest quotation is pruned
EXACT_MATCH_BONUS = 0.2  # added to the overlap of 1 that an exact match has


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
        threshold: float = BEAM_THRESHOLD,
    ) -> None:
        """`priors` are added to the log-odds of quoting each text."""
        self._quotable, self._priors, self._max_tokens = quotable, priors, max_tokens
        self._threshold = threshold
        self._found: list[Quotation] = []
        self._floor = -math.inf

    def search(self, stream: Stream, logprobs: Floats, width: int) -> list[Quotation]:
        """From the `width` likeliest first tokens, by `logprobs`. `stream` is left as it was."""
        openings = self._quotable.first_tokens(logprobs)
        valid = ((token, [*self._quotable.word_starts(starts)]) for token, starts in openings)
        best = islice((each for each in valid if each[1]), width)
        pending = [_Branch(float(logprobs[t]), [t], starts, stream) for t, starts in best][::-1]
        while pending:  # depth first, so that a good quotation soon raises the floor
            if (branch := pending.pop()).logprob >= self._floor:
                pending += self._follow(branch)
        return self._found

    def _follow(self, branch: _Branch) -> list[_Branch]:
        """Record each possible end until the texts diverge; return the branches, the best last."""
        logprob, tokens, live, parent = branch
        quotable, stream, logits_ahead = self._quotable, parent.fork(), deque[Floats]()
        while len(tokens) < self._max_tokens:
            whole = quotable.whole_words(live, len(tokens))
            followers = quotable.followers(live, len(tokens))
            if whole:
                followers = {t: s for t, s in followers.items() if t not in quotable.end_tokens}
            if not followers:
                live = whole or live
                break
            if not logits_ahead:
                fed = [tokens[-1], *quotable.forced_tokens(live, len(tokens), LOOKAHEAD)]
                logits_ahead.extend(stream.feed(fed, len(fed)))
            logits = logits_ahead.popleft()
            odds = [logits[t] + self._prior(s) - self._prior(live) for t, s in followers.items()]
            ending = quotable.end_score(logits) if whole else -math.inf
            *continues, ends = (logprob + log_softmax(np.array([*odds, ending]))).tolist()
            self._record(tokens, whole, ends)

            branches = [
                _Branch(score, [*tokens, token], followers[token], stream)
                for score, token in sorted(zip(continues, followers, strict=True))
            ]
            if len(branches) > 1 or branches[0].logprob < self._floor:  # no lookahead past a fork
                return branches
            logprob, tokens, live, _ = branches[0]
        self._record(tokens, live, logprob)
        return []

    def _prior(self, starts: Sequence[Start]) -> float:
        return max(self._priors[text] for text, _ in starts)

    def _record(self, tokens: list[int], starts: Sequence[Start], logprob: float) -> None:
        if starts:
            places = [self._quotable.place(start, len(tokens)) for start in starts]
            self._found.append(Quotation(tokens, places, logprob))
            self._floor = max(self._floor, logprob - self._threshold)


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
    sizes, probs = has_word.sum(1), np.exp([quotation.logprob for quotation in found])
    overlap = 2 * has_word @ has_word.T / (sizes[:, None] + sizes) @ probs
    best = int(np.argmax(overlap + EXACT_MATCH_BONUS * probs))
    return found[best], min(float(overlap[best]), 1.0)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower()) or [text]
