"""From the model's probability for an answer to the chance that it is right (Platt scaling)."""

import math

LEAST_DOUBT = 1e-6  # a probability of 1 has no log-odds


def log_odds(logprob: float) -> float:
    return logprob - math.log(max(-math.expm1(logprob), LEAST_DOUBT))


def calibrated(logprob: float, slope: float, bias: float) -> float:
    """With a slope of 1 and no bias, the probability itself."""
    scaled = slope * log_odds(logprob) + bias
    return math.exp(min(scaled, 0)) / (1 + math.exp(-abs(scaled)))  # a sigmoid that cannot overflow
