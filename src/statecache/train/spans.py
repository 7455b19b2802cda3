"""What span decoding would let a batch's answers choose from, so that training can do the same."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from statecache.compose.unmixing import token_masses

CANDIDATES = 2048  # in the sampled softmax


class Asked(NamedTuple):
    pool: Sequence[list[int]]  # the tokens of its chunks, the most relevant last
    presence: Sequence[float]  # their relevance, over the best one's
    answer: list[int]


class SpanChoices(NamedTuple):
    candidates: Tensor  # token ids, in order: all that the batch uses, and others by chance
    offsets: Tensor  # (answer_positions, candidates), added to logits; minus infinity bars a token
    steps: Tensor  # (2, unpadded answer_positions): the question, and how far into its answer
    held: Tensor  # (questions, some): the candidates that its pool holds
    masses: Tensor  # (questions, some), of those; 0 pads


def list_choices(
    questions: Sequence[Asked],
    positions: int,
    end: int,
    vocabulary: int,
    chunk_prior: float,
    rng: np.random.Generator,
) -> SpanChoices:
    masses = [token_masses(asked.pool, asked.presence) | {end: 1.0} for asked in questions]
    used = {
        token
        for mass, asked in zip(masses, questions, strict=True)
        for token in (*mass, *asked.answer)
    }
    keys = rng.random(vocabulary)
    keys[list(used)] = -1
    candidates = np.sort(np.argsort(keys)[: max(CANDIDATES, len(used))])

    rows = [row for asked in questions for row in _allowed(asked, end, chunk_prior)]
    offsets = np.zeros((positions, len(candidates)), np.float32)
    offsets[: len(rows)] = -np.inf
    for line, row in zip(offsets, rows, strict=False):
        line[candidates.searchsorted(list(row))] = list(row.values())

    held = np.zeros((len(questions), max(map(len, masses))), np.int64)
    weights = np.zeros(held.shape, np.float32)
    for at, mass in enumerate(masses):
        held[at, : len(mass)] = candidates.searchsorted(list(mass))
        weights[at, : len(mass)] = list(mass.values())
    steps = [(at, step) for at, asked in enumerate(questions) for step in range(len(asked.answer))]
    return SpanChoices(
        *map(torch.from_numpy, (candidates, offsets, np.array(steps).T, held, weights))
    )


def _allowed(asked: Asked, end: int, chunk_prior: float) -> Iterator[dict[int, float]]:
    """Before each token of the answer, those that may come, and the change in the chunk's prior.

    A quotation has the prior of the best chunk that holds it.
    """
    priors = (chunk_prior * np.log(asked.presence)).tolist()
    chunks = zip(asked.pool, priors, strict=True)
    live = [(tokens, at, prior) for tokens, prior in chunks for at in range(len(tokens))]
    paid = 0.0
    for token in asked.answer:
        options = {token: 0.0, end: 0.0} | {tokens[at]: prior - paid for tokens, at, prior in live}
        yield options
        paid += options[token]
        live = [(t, at + 1, prior) for t, at, prior in live if t[at] == token and at + 1 < len(t)]
