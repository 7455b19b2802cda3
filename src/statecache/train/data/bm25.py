"""The store's BM25, over texts that are in no store.

Training ranks freshly cut chunks for thousands of questions a second, which is too many for a
store. The formula is that of its FTS5 index; only the stemming is cruder.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from statecache.arrays import Floats
from statecache.store.bm25 import K1, MIN_IDF, B

STEM_LETTERS = 6
_WORD = re.compile(r"[^\W_]+")
# Too common to count; or, like "which", common in questions alone.
_IGNORED = re.compile(r"the|of|and|in|to|a|wh(?:at|ich|om?|ose|en|ere|y)|how|do|does|did")


def terms(text: str) -> list[str]:
    words = _WORD.findall(text.lower())
    return [word.removesuffix("s")[:STEM_LETTERS] for word in words if not _IGNORED.fullmatch(word)]


class InMemoryBm25:
    def __init__(self, texts: Iterable[str], background: "InMemoryBm25 | None" = None) -> None:
        """A term's IDF is computed as if the texts of `background` were in the index too."""
        self._background = background
        self._postings: dict[str, list[tuple[int, int]]] = defaultdict(list)
        self._weights: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        lengths = []
        for at, text in enumerate(texts):
            counts = Counter(terms(text))
            lengths.append(counts.total())
            for term, count in counts.items():
                self._postings[term].append((at, count))
        mean_length = max(1.0, sum(lengths) / max(1, len(lengths)))
        self._damping = K1 * (1 - B + B * np.array(lengths) / mean_length)

    def scores(self, query: Iterable[str]) -> Floats:
        """One for each text."""
        scores = np.zeros(len(self._damping), np.float32)
        for term in dict.fromkeys(query):
            if term in self._postings:
                texts, weights = self._weights.get(term) or self._term_weights(term)
                scores[texts] += weights
        return scores

    def _term_weights(self, term: str) -> tuple[np.ndarray, np.ndarray]:
        indexes = [self, self._background] if self._background else [self]
        total = sum(len(index._damping) for index in indexes)
        frequency = sum(len(index._postings.get(term, ())) for index in indexes)
        idf = max(MIN_IDF, math.log((total - frequency + 0.5) / (frequency + 0.5)))
        texts, counts = np.array(self._postings[term]).T
        weights = idf * (K1 + 1) * counts / (counts + self._damping[texts])
        self._weights[term] = texts, weights.astype(np.float32)
        return self._weights[term]
