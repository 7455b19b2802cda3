"""Swapping tokens for their neighbours in the embedding: "France" for "Spain", "built" for "made".

In a question alone, that rewords it. In chunks and their questions alike, it disguises an example,
so that an answer seen in an earlier epoch has to be read from the state again.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import zip_longest
from random import Random

import numpy as np
import torch

from statecache.model.config import EMBEDDINGS
from statecache.model.folder import Model

NEIGHBOURS = 6
COMMON_TOKENS = 600  # the bytes and the first merges, which include the function words
_WORD = re.compile(r" [a-z]{3,}")
_SHAPES = [_WORD, *map(re.compile, (r" [A-Z][a-z]+", r"[a-z]{2,}", r" \d{4}", r" \d{1,3}"))]
_ASKING = re.compile(r" (?:[Ww]h(?:at|ich|om?|ose|en|ere|y)|[Hh]ow|many|much|did|does)")


class Lookalikes:
    def __init__(self, model: Model) -> None:
        tokenizer = model.tokenizer
        vectors = model.weights[EMBEDDINGS][: tokenizer.size]
        vectors = vectors - vectors.mean(0)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)

        ids_by_shape = defaultdict(list)
        texts = [tokenizer.decode([token]) for token in range(tokenizer.size)]
        for token, text in list(enumerate(texts))[min(COMMON_TOKENS, tokenizer.size // 2) :]:
            for shape in _SHAPES:
                if shape.fullmatch(text) and not _ASKING.fullmatch(text):
                    ids_by_shape[shape].append(token)
        self._words = frozenset(ids_by_shape[_WORD])
        self._endings = frozenset(at for at, text in enumerate(texts) if text[:1].isalpha())
        self._vectors = vectors
        self._kinds = [np.array(ids) for ids in ids_by_shape.values() if len(ids) > NEIGHBOURS + 1]

    def pick(self, token: int, rng: Random) -> int:
        return int(self._table[token, rng.randrange(NEIGHBOURS)])

    def reword(self, question: list[int], share: float, rng: Random) -> list[int]:
        """Names and numbers stay, as a person who asks would keep them."""
        return [
            self.pick(token, rng)
            if token in self._words and following not in self._endings and rng.random() < share
            else token
            for token, following in zip_longest(question, question[1:])
        ]

    def disguise(self, share: float, rng: Random) -> Sequence[int]:
        """What each token id becomes, with about `share` of those that can be swapped."""
        ids = np.arange(len(self._vectors))
        if not share:
            return range(len(ids))
        draws = np.random.default_rng(rng.getrandbits(64))
        picked = self._table[ids, draws.integers(NEIGHBOURS, size=len(ids))]
        return np.where(draws.random(len(ids)) < share, picked, ids).tolist()

    @cached_property
    def _table(self) -> np.ndarray:
        """(tokens, NEIGHBOURS); a token of no listed shape has only itself."""
        table = np.arange(len(self._vectors)).repeat(NEIGHBOURS).reshape(-1, NEIGHBOURS)
        for ids in self._kinds:
            for rows in np.array_split(ids, len(ids) // 1024 + 1):
                likeness = torch.from_numpy(self._vectors[rows] @ self._vectors[ids].T)
                table[rows] = ids[likeness.topk(NEIGHBOURS + 1).indices[:, 1:].numpy()]
        return table
