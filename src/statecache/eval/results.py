"""What `eval` returns. These are the fields of its JSON; one that does not apply is null."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

RESAMPLES, AT_ONCE = 2000, 100
BINS = 10
VERDICTS = ("right", "wrong", "declined", "declined_unanswerable")  # the scores of `own`


class Estimate(msgspec.Struct):
    """A mean over examples, and its 95% percentile bootstrap interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        sample, rng = np.array(values), np.random.default_rng(0)
        batches = (rng.choice(sample, (AT_ONCE, len(sample))) for _ in range(RESAMPLES // AT_ONCE))
        means = [batch.mean(1) for batch in batches]
        return cls(float(sample.mean()), *np.percentile(means, [2.5, 97.5]).tolist())


class Calibration(msgspec.Struct):
    """How well the answers' confidence foretells their score: F1, or right and wrong."""

    error: float  # the expected calibration error, from 0 to 1, over ten bins of equal width
    confident_half: float  # the score of the more confident half

    @classmethod
    def of(cls, confidences: Sequence[float], scores: Sequence[float]) -> "Calibration":
        foretold, scored = np.array(confidences), np.array(scores)
        bins = np.minimum(foretold * BINS, BINS - 1).astype(int)
        gaps = np.bincount(bins, foretold - scored / 100)
        surer = np.argsort(-foretold, kind="stable")[: (len(scored) + 1) // 2]
        return cls(float(np.abs(gaps).sum() / len(scored)), float(scored[surer].mean()))


class OfKind(msgspec.Struct):
    """The means over the examples of one kind."""

    examples: int
    scores: dict[str, float]
    recall: float | None
    recall_at_5: float | None


class Row(msgspec.Struct):
    """Scores and shares are in percent, except log-perplexity, which is in nats a token."""

    settings: dict[str, Any]  # with the task's parameters
    examples: int
    unanswerable: int  # of those
    scores: dict[str, Estimate]  # the main one first; each over the examples that have it
    difference: Estimate | None  # of the main score from the first row's, example by example
    chance: float | None
    recall: float | None  # of a gold chunk among those retrieved
    recall_at_5: float | None  # among the best five of them
    gold_weight: float | None  # the gold chunks' share of the relevance
    chunks: float
    tokens_read: float
    compose_ms: float
    latency_ms: float
    encoded_tokens_per_s: float | None
    bytes_per_state: int
    state_bytes: int  # that the states of the whole store take, or would
    index_bytes: int
    calibration: Calibration | None  # of the answers that were given
    kinds: dict[str, OfKind] | None


class Evaluation(msgspec.Struct):
    task: str
    data: str
    seed: int
    varied: list[str]  # the settings that tell the rows apart
    rows: list[Row]


class Outcome(msgspec.Struct):
    """Of one example in one row."""

    question: str
    kind: str | None
    wanted: str
    given: str | None
    scores: dict[str, float]
    chance: float | None
    recall: float | None
    recall_at_5: float | None
    gold_weight: float | None
    chunks: int
    tokens_read: int
    compose_ms: float
    latency_ms: float
    confidence: float | None

    @property
    def main_score(self) -> float:
        """An answer to an unanswerable question earns nothing."""
        return 0.0 if "declined_unanswerable" in self.scores else next(iter(self.scores.values()))

    @property
    def is_declined(self) -> bool:
        return bool(self.scores.get("declined") or self.scores.get("declined_unanswerable"))


def label(row: Row, names: Sequence[str]) -> str:
    return ", ".join(f"{name}={row.settings[name]}" for name in names)
