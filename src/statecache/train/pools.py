"""Which of a batch's chunks each question is answered from, and how relevant each is."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from statecache.arrays import Floats
from statecache.compose.relevance import from_logits
from statecache.train.decoys import Decoy
from statecache.train.examples import Example

GOLD_REACH = 3.0  # a gold chunk whose logit lay further below the best could not be read


class _Claim(IntEnum):
    """To a place in a question's pool."""

    BARRED = 0
    NONE = 1
    DECOY = 2
    GOLD = 3
    ANSWER = 4


class Pools(NamedTuple):
    """Each is (pool_size, questions), the most relevant chunk last."""

    chunks: NDArray[np.int64]
    relevance: Floats
    gold: NDArray[np.bool_]


def draw_pools(
    examples: Sequence[Example],
    scores: Floats,
    decoys: Sequence[Decoy],
    size: int,
    gammas: Floats,
    by_score: bool,
    rng: np.random.Generator,
) -> Pools:
    """The gold chunks, then the question's own decoys, then the best of the rest or any of them.

    `scores` are the retriever's, (chunks, questions). The decoys are numbered after the chunks.
    """
    real = len(scores)
    scores = np.pad(scores, ((0, len(decoys)), (0, 0)))
    claim = np.full(scores.shape, _Claim.NONE)
    claim[real:] = _Claim.BARRED
    for at, decoy in enumerate(decoys, real):
        if gold := examples[decoy.example].gold:
            scores[at, decoy.example] = scores[gold[0], decoy.example] + decoy.lead
            claim[at, decoy.example] = _Claim.DECOY
    for question, example in enumerate(examples):
        claim[list(example.barred), question] = _Claim.BARRED
        claim[list(example.gold), question] = _Claim.GOLD
        claim[list(example.gold[:1]), question] = _Claim.ANSWER

    rank = rng.random(scores.shape) * 1e-3 + (scores if by_score else 0)
    questions = np.arange(len(examples))
    chunks = np.lexsort((rank, claim), axis=0)[-size:]
    is_gold = claim[chunks, questions] >= _Claim.GOLD
    logits = gammas * scores[chunks, questions]
    logits += is_gold * (logits.max(0) - GOLD_REACH - logits).clip(0)
    order = np.lexsort((rank[chunks, questions], logits), axis=0), questions
    return Pools(chunks[order], from_logits(logits[order]).astype(np.float32), is_gold[order])
