"""Swapping tokens for their neighbours in the embedding: "France" for "Spain", "built" for "made".

In a question alone, that rewords it. In a chunk and its questions alike, it disguises an example,
so that an answer seen in an earlier epoch has to be read from the state again.
"""

import re
from collections import defaultdict
from random import Random

import numpy as np

from statecache.model.folder import Model

NEIGHBOURS = 6
COMMON_TOKENS = 600  # the bytes and the first merges, which include the function words
_WORD = re.compile(r" [a-z]{3,}")
_SHAPES = [_WORD, *map(re.compile, (r" [A-Z][a-z]{2,}", r" \d{4}", r" \d{1,3}"))]


class Lookalikes:
    def __init__(self, model: Model) -> None:
        tokenizer = model.tokenizer
        vectors = model.weights["backbone.embeddings.weight"][: tokenizer.size]
        vectors = vectors - vectors.mean(0)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)

        ids_by_shape = defaultdict(list)
        for token in range(COMMON_TOKENS, tokenizer.size):
            text = tokenizer.decode([token])
            for shape in _SHAPES:
                if shape.fullmatch(text):
                    ids_by_shape[shape].append(token)
        self._words = frozenset(ids_by_shape[_WORD])

        # (tokens, NEIGHBOURS); a token of no listed shape has only itself
        self._table = np.arange(tokenizer.size).repeat(NEIGHBOURS).reshape(-1, NEIGHBOURS)
        for ids in (np.array(ids) for ids in ids_by_shape.values() if len(ids) > NEIGHBOURS + 1):
            for rows in np.array_split(ids, len(ids) // 1024 + 1):
                distance = -vectors[rows] @ vectors[ids].T
                nearest = np.argpartition(distance, range(NEIGHBOURS + 1))[:, 1 : NEIGHBOURS + 1]
                self._table[rows] = ids[nearest]

    def reword(self, question: list[int], share: float, rng: Random) -> list[int]:
        """Names and numbers stay, as a person who asks would keep them."""
        return [
            self._pick(token, rng) if token in self._words and rng.random() < share else token
            for token in question
        ]

    def disguise(self, chunk: list[int], share: float, rng: Random) -> dict[int, int]:
        """Replacements for about `share` of the chunk's distinct tokens."""
        distinct = dict.fromkeys(chunk)
        return {token: self._pick(token, rng) for token in distinct if rng.random() < share}

    def _pick(self, token: int, rng: Random) -> int:
        return int(self._table[token, rng.randrange(NEIGHBOURS)])
