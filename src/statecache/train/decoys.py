"""Altered copies of a gold chunk, which teach a model to read closely and to heed relevance."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

from statecache.train.examples import Chunk, Example
from statecache.train.lookalikes import Lookalikes


class Decoy(NamedTuple):
    example: int  # the one whose pool it joins
    tokens: list[int]
    lead: float  # its retrieval score less the gold chunk's


def conflicting(
    examples: Sequence[Example], chunks: Sequence[Chunk], rng: Random
) -> Iterator[Decoy]:
    """The same statement with another answer, ranked lower, as an outdated record would be."""
    for at, tokens in _with_other_answers(examples, chunks, rng):
        yield Decoy(at, tokens, -rng.uniform(2, 10))


def perturbed(
    examples: Sequence[Example], chunks: Sequence[Chunk], lookalikes: Lookalikes, rng: Random
) -> Iterator[Decoy]:
    """A like statement about something else, ranked about as high, to be told by reading."""
    for at, tokens in _with_other_answers(examples, chunks, rng):
        swaps = {token: lookalikes.pick(token, rng) for token in examples[at].prompt}
        if (altered := [swaps.get(token, token) for token in tokens]) != tokens:
            yield Decoy(at, altered, rng.gauss(-1, 2))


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
