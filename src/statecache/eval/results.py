"""What `eval` returns. These are the fields of its JSON; one that does not apply is null."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import msgspec
import numpy as np

RESAMPLES, BATCH = 2000, 100  # of the bootstrap
BINS = 10
VERDICTS = ("right", "wrong", "declined", "declined_unanswerable")  # the scores of `own`
_AVERAGED = ("chance", "recall", "recall_at_5", "gold_weight")
_COSTS = ("chunks", "tokens_read", "compose_ms", "latency_ms")


class Outcome(msgspec.Struct):
    """Of one example in one row."""

    question: str
    kind: str | None
    wanted: str
    given: str | None = None
    scores: dict[str, float] = {}
    chance: float | None = None
    recall: float | None = None
    recall_at_5: float | None = None
    gold_weight: float | None = None
    chunks: int = 0
    tokens_read: int = 0
    compose_ms: float = 0.0
    latency_ms: float = 0.0
    confidence: float | None = None

    @property
    def main_score(self) -> float:
        """An answer to an unanswerable question earns nothing."""
        return 0.0 if "declined_unanswerable" in self.scores else next(iter(self.scores.values()))

    @property
    def is_declined(self) -> bool:
        return bool(self.scores.get("declined") or self.scores.get("declined_unanswerable"))


class Estimate(msgspec.Struct):
    """A mean over examples, and its 95% percentile bootstrap interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        sample, rng = np.array(values), np.random.default_rng(0)
        batches = (rng.choice(sample, (BATCH, len(sample))) for _ in range(RESAMPLES // BATCH))
        means = [batch.mean(1) for batch in batches]
        return cls(float(sample.mean()), *np.percentile(means, [2.5, 97.5]).tolist())


class Calibration(msgspec.Struct):
    """How well the answers' confidence predicts their score: F1, or right and wrong."""

    error: float  # the expected calibration error, from 0 to 1, over ten bins of equal width
    confident_half: float  # the score of the more confident half

    @classmethod
    def of(cls, confidences: Sequence[float], scores: Sequence[float]) -> "Calibration":
        predicted, actual = np.array(confidences), np.array(scores)
        bins = np.minimum(predicted * BINS, BINS - 1).astype(int)
        gaps = np.bincount(bins, predicted - actual / 100)
        confident = np.argsort(-predicted, kind="stable")[: (len(actual) + 1) // 2]
        return cls(float(np.abs(gaps).sum() / len(actual)), float(actual[confident].mean()))


class OfKind(msgspec.Struct):
    """The means over the examples of one kind."""

    examples: int
    scores: dict[str, float]
    recall: float | None
    recall_at_5: float | None

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> "OfKind":
        scores = {name: fmean(values) for name, values in _scores(outcomes).items()}
        return cls(len(outcomes), scores, _mean(outcomes, "recall"), _mean(outcomes, "recall_at_5"))


class Row(msgspec.Struct):
    """Scores and shares are in percent, except log-perplexity, which is in nats a token."""

    settings: dict[str, Any]  # with the task's parameters
    examples: int
    unanswerable: int  # of those
    scores: dict[str, Estimate]  # the main one first; each over the examples that have it
    difference: Estimate | None  # of the main score from the first row's, example by example
    chance: float | None  # the main score of a guess
    recall: float | None  # of a gold chunk among those retrieved
    recall_at_5: float | None  # among the best five of them
    gold_weight: float | None  # the gold chunks' share of the relevance
    chunks: float  # this and the next three are means over the examples
    tokens_read: float
    compose_ms: float
    latency_ms: float  # without the encoding of missing states
    encoded_tokens_per_s: float | None  # of that encoding
    bytes_per_state: int
    state_bytes: int  # that the states of the whole store take, or would
    index_bytes: int
    calibration: Calibration | None  # of the answers that were given
    kinds: dict[str, OfKind] | None  # the means over each `kind` of question

    @classmethod
    def of(cls, settings: dict[str, Any], outcomes: Sequence[Outcome], **of_store: Any) -> "Row":
        scores, kinds = _scores(outcomes), sorted({each.kind for each in outcomes if each.kind})
        answered = [each for each in outcomes if not each.is_declined]
        pairs = [(it.confidence, it.main_score) for it in answered if it.confidence is not None]
        return cls(
            settings=settings,
            examples=len(outcomes),
            unanswerable=len(scores.get("declined_unanswerable", ())),
            scores={name: Estimate.of(values) for name, values in scores.items()},
            difference=None,
            calibration=Calibration.of(*zip(*pairs, strict=True)) if pairs else None,
            kinds={k: OfKind.of([it for it in outcomes if it.kind == k]) for k in kinds} or None,
            **{name: _mean(outcomes, name) for name in (*_AVERAGED, *_COSTS)},
            **of_store,
        )


class Evaluation(msgspec.Struct):
    task: str
    data: str
    seed: int
    varied: list[str]  # the settings that tell the rows apart
    rows: list[Row]


def paired_difference(outcomes: Sequence[Outcome], baseline: Sequence[Outcome]) -> Estimate | None:
    """In the main score, if the questions are the same."""
    if [each.question for each in outcomes] != [each.question for each in baseline]:
        return None
    main, values = next(iter(_scores(outcomes).items()))
    return Estimate.of(np.subtract(values, _scores(baseline)[main]).tolist())


def _scores(outcomes: Sequence[Outcome]) -> dict[str, list[float]]:
    """Each score's values, over the examples that have it. The main one is first."""
    names = dict.fromkeys(name for each in outcomes for name in each.scores)
    if "wrong" in names:
        names = dict.fromkeys(name for name in VERDICTS if name in names) | names
    return {name: [o.scores[name] for o in outcomes if name in o.scores] for name in names}


def _mean(outcomes: Sequence[Outcome], field: str) -> Any:
    known = [value for each in outcomes if (value := getattr(each, field)) is not None]
    return fmean(known) if known else None
