"""Each question's pool: which of a batch's chunks it is answered from, and how relevant each is.

Distractors are altered copies of a gold chunk. They teach a model to read closely and to use
relevance.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from statecache.arrays import Floats
from statecache.compose.relevance import from_logits
from statecache.train.data.augment import SimilarTokens
from statecache.train.data.examples import Chunk, Example

GOLD_MARGIN = 3.0  # a gold chunk whose logit lay further below the best could not be read


class Distractor(NamedTuple):
    example: int  # the one whose pool it joins
    tokens: list[int]
    margin: float  # its retrieval score minus the gold chunk's


def conflicting(
    examples: Sequence[Example], chunks: Sequence[Chunk], rng: Random
) -> Iterator[Distractor]:
    """The same statement with another answer, ranked lower, as an outdated record would be."""
    for at, tokens in _with_other_answers(examples, chunks, rng):
        yield Distractor(at, tokens, -rng.uniform(2, 10))


def perturbed(
    examples: Sequence[Example], chunks: Sequence[Chunk], similar: SimilarTokens, rng: Random
) -> Iterator[Distractor]:
    """A hard negative: a similar statement about something else, ranked about as high."""
    for at, tokens in _with_other_answers(examples, chunks, rng):
        swaps = {token: similar.pick(token, rng) for token in examples[at].prompt}
        if (altered := [swaps.get(token, token) for token in tokens]) != tokens:
            yield Distractor(at, altered, rng.gauss(-1, 2))


def _with_other_answers(
    examples: Sequence[Example], chunks: Sequence[Chunk], rng: Random
) -> Iterator[tuple[int, list[int]]]:
    quoting = [
        (at, example, example.quoted) for at, example in enumerate(examples) if example.quoted
    ]
    for at, example, quoted in rng.sample(quoting, len(quoting)):
        others = [other for _, other, _ in quoting if other.target != example.target]
        # Questions that open alike tend to have answers of a kind.
        alike = [other for other in others if other.prompt[:2] == example.prompt[:2]]
        if others:
            tokens = chunks[example.gold[0]].tokens.copy()
            tokens[quoted] = rng.choice(alike or others).target[:-1]
            yield at, tokens


class _Priority(IntEnum):
    """For a place in a question's pool."""

    EXCLUDED = 0
    NONE = 1
    DISTRACTOR = 2
    GOLD = 3
    ANSWER = 4


def draw_pools(
    examples: Sequence[Example],
    scores: Floats,
    distractors: Sequence[Distractor],
    size: int,
    gammas: Floats,
    by_score: bool,
    rng: np.random.Generator,
) -> tuple[NDArray[np.int64], Floats, NDArray[np.bool_]]:
    """The gold chunks, then the question's distractors, then the best of the rest or any of them.

    `scores` are the retriever's, (chunks, questions). Distractors are numbered after the chunks.
    Returns a `Batch`'s pools, relevance and gold.
    """
    real = len(scores)
    scores = np.pad(scores, ((0, len(distractors)), (0, 0)))
    priority = np.full(scores.shape, _Priority.NONE)
    priority[real:] = _Priority.EXCLUDED
    for at, distractor in enumerate(distractors, real):
        if gold := examples[distractor.example].gold:
            scores[at, distractor.example] = scores[gold[0], distractor.example] + distractor.margin
            priority[at, distractor.example] = _Priority.DISTRACTOR
    for question, example in enumerate(examples):
        priority[list(example.excluded), question] = _Priority.EXCLUDED
        priority[list(example.gold), question] = _Priority.GOLD
        priority[list(example.gold[:1]), question] = _Priority.ANSWER

    rank = rng.random(scores.shape) * 1e-3 + (scores if by_score else 0)
    questions = np.arange(len(examples))
    chunks = np.lexsort((rank, priority), axis=0)[-size:]
    is_gold = priority[chunks, questions] >= _Priority.GOLD
    logits = gammas * scores[chunks, questions]
    logits += is_gold * (logits.max(0) - GOLD_MARGIN - logits).clip(0)
    order = np.lexsort((rank[chunks, questions], logits), axis=0), questions
    return chunks[order], from_logits(logits[order]).astype(np.float32), is_gold[order]
