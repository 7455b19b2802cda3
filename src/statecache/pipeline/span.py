"""Decoding that can only quote the retrieved chunks, a token at a time."""

import re
from collections.abc import Iterable, Mapping, Sequence

from statecache.arrays import Floats
from statecache.model.tokenizer import Tokenizer
from statecache.pipeline.generate import Place
from statecache.pipeline.quotable import Quotable, Start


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
        sound = (option for option in self._options(scores) if any(quotable.sound(option[1])))
        token, live = next(sound, (None, []))
        if token is None or quotable.ending(scores) >= scores[token]:
            whole = quotable.whole(self._live, self._length)
            if whole or token is None:
                self._live = whole
                return None, quotable.endings
        self._live, self._length = live, self._length + 1
        return token, [token]

    def allowed(self) -> list[int]:
        return [*{*self._quotable.followers(self._live, self._length), *self._quotable.endings}]

    def foresee(self, most: int) -> list[int]:
        return self._quotable.ahead(self._live, self._length, most)

    def answer(self) -> str:
        places = (self._quotable.place(s, self._length) for s in self._quotable.sound(self._live))
        return next(map(self._quotable.text_at, places), "")

    def places(self) -> list[Place]:
        return [self._quotable.place(s, self._length) for s in self._quotable.sound(self._live)]

    def _options(self, scores: Floats) -> Iterable[tuple[int, list[Start]]]:
        """The tokens that may come next, the likeliest first."""
        if not self._length:
            return self._quotable.openings(penalised(scores, self._first_token_penalties))
        followers = self._quotable.followers(self._live, self._length)
        return sorted(followers.items(), key=lambda option: -scores[option[0]])
