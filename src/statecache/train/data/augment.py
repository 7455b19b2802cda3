"""Data augmentation: swapping tokens for similar ones, and giving plain prose Markdown's layout."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import zip_longest
from random import Random
from typing import NamedTuple

import numpy as np
import torch

from statecache.corpus.chunker import Span, sentence_spans
from statecache.model.config import EMBEDDINGS
from statecache.model.folder import Model
from statecache.train.data.sources import Passage

NEIGHBOURS = 6
COMMON_TOKENS = 600  # the bytes and the first merges, which include the function words
_WORD = re.compile(r" [a-z]{3,}")
_SHAPES = [_WORD, *map(re.compile, (r" [A-Z][a-z]+", r"[a-z]{2,}", r" \d{4}", r" \d{1,3}"))]
_QUESTION_WORD = re.compile(r" (?:[Ww]h(?:at|ich|om?|ose|en|ere|y)|[Hh]ow|many|much|did|does)")

Insertion = tuple[int, str]  # a position in the passage, and what goes before it
_MARKABLE = re.compile(r"(?<= )\w{4,}(?: [A-Z]\w+)*(?=[ ,.])")


class SimilarTokens:
    """Neighbours in embedding space: "France" for "Spain", "built" for "made".

    Swapping them in a question alone rewords it. Swapping them in chunks and questions alike
    disguises an example, so that an answer from an earlier epoch cannot be recalled by heart.
    """

    def __init__(self, model: Model) -> None:
        tokenizer = model.tokenizer
        vectors = model.weights[EMBEDDINGS][: tokenizer.size]
        vectors = vectors - vectors.mean(0)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)

        ids_by_shape = defaultdict(list)
        texts = [tokenizer.decode([token]) for token in range(tokenizer.size)]
        for token, text in list(enumerate(texts))[min(COMMON_TOKENS, tokenizer.size // 2) :]:
            for shape in _SHAPES:
                if shape.fullmatch(text) and not _QUESTION_WORD.fullmatch(text):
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
                similarity = torch.from_numpy(self._vectors[rows] @ self._vectors[ids].T)
                table[rows] = ids[similarity.topk(NEIGHBOURS + 1).indices[:, 1:].numpy()]
        return table


class Restyled(NamedTuple):
    text: str
    insertions: list[Insertion]

    def locate(self, span: Span) -> Span:
        """Where a span of the passage has come to lie."""
        start, end = span
        return (
            start + sum(len(added) for at, added in self.insertions if at <= start),
            end + sum(len(added) for at, added in self.insertions if at < end),
        )


def restyle(passage: Passage, rng: Random) -> Restyled:
    """At random: a heading, a list, paragraphs, emphasis and hard wraps, as notes have them."""
    text = passage.text
    styles = ((0.6, _heading), (0.25, _list), (0.25, _paragraphs), (0.3, _emphasis))
    chosen = [style for share, style in styles if rng.random() < share]
    insertions = sorted((i for style in chosen for i in style(passage, rng)), key=lambda i: i[0])
    for at, added in reversed(insertions):
        text = text[:at] + added + text[at:]
    if rng.random() < 0.4:  # a space becomes a line break, so nothing moves
        text = re.sub(rf"(?m)(.{{{rng.randint(60, 95)}}}\S*) ", "\\1\n", text)
    return Restyled(text, insertions)


def _heading(passage: Passage, rng: Random) -> Iterator[Insertion]:
    titles = [word.capitalize() for word in _MARKABLE.findall(passage.text)]
    title = passage.title if rng.random() < 0.5 else ""
    if title := title or (rng.choice(titles) if titles else ""):
        yield 0, f"{rng.choice(('# ', '## ', '## ', '### ', ''))}{title}\n\n"


def _list(passage: Passage, rng: Random) -> Iterator[Insertion]:
    bullet = rng.choice(("-", "-", "*", None))
    for number, (start, _) in enumerate(sentence_spans(passage.text)[rng.randint(0, 1) :], 1):
        yield start, f"\n{bullet or f'{number}.'} "


def _paragraphs(passage: Passage, rng: Random) -> Iterator[Insertion]:
    starts = (start for start, _ in sentence_spans(passage.text)[1:])
    return ((start, "\n\n") for start in starts if rng.random() < 0.4)


def _emphasis(passage: Passage, rng: Random) -> Iterator[Insertion]:
    mark = rng.choice(("**", "**", "*", "`", "`"))
    for match in _MARKABLE.finditer(passage.text):
        if rng.random() < 0.06:
            yield from ((match.start(), mark), (match.end(), mark))
