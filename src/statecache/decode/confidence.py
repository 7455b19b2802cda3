"""Confidence: the calibrated probability that an answer is right."""

import math
from collections.abc import Mapping
from typing import NamedTuple

EPSILON = 1e-6  # a probability of 1 has no log-odds
# Such questions are too rare in a manual to fit a weight from, so the fit shrinks towards this.
PRIOR_WEIGHTS = {"unknown_name": -2.0}
DEFAULT_WEIGHTS = {"sentence": 1.0, "supported": 1.0, "span": 1.0, **PRIOR_WEIGHTS}


class Evidence(NamedTuple):
    """The features from which a reader's confidence is predicted."""

    sentence: float  # the pointer's log-probability of the sentence
    passage: float  # and of all the sentences of the passage
    no_answer: float  # its log-odds that the chunks hold none
    supported: float  # the check's log-odds that the sentence answers
    relevance: float  # the log of its chunk's relevance, relative to the best chunk's
    unmatched: float  # the share of the question's words that the passage lacks
    unknown: float  # and that all the chunks lack
    form: float  # the log-probability of the likeliest form of answer
    polarity: float  # the log-odds of the likelier of yes and no
    unknown_name: float  # 1 if the question names something that no chunk mentions
    # Of a short span, once there is one:
    span: float = 0.0  # its log-probability
    echo: float = 0.0  # 1 if it only repeats words of the question

    def log_odds(self, weights: Mapping[str, float] | None) -> float:
        """By a logistic regression, which train/reader/calibrate.py fits."""
        terms = {"bias": 1.0, **self._asdict()}
        return sum(weight * terms[name] for name, weight in (weights or DEFAULT_WEIGHTS).items())


def log_odds(logprob: float) -> float:
    return logprob - math.log(max(-math.expm1(logprob), EPSILON))


def calibrated(logprob: float, slope: float, bias: float) -> float:
    """Platt scaling. With a slope of 1 and no bias, the probability itself."""
    return sigmoid(slope * log_odds(logprob) + bias)


def sigmoid(x: float) -> float:
    return math.exp(min(x, 0)) / (1 + math.exp(-abs(x)))  # so that it cannot overflow
