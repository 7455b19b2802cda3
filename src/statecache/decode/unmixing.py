"""Taking the crosstalk out of the logits of the tokens that can be quoted.

What a pointer layer recalls is a sum of its chunks' embeddings, Σ s_v·e_v, and a logit is that
sum's product with one of them. Embeddings are not orthogonal, so every token's score s_v leaks into
every other's logit. Given which tokens the chunks hold, ridge regression gives the scores back:

    s = R·(R·G·R + ridge)⁻¹·R·logits

G has the embeddings' products over d_model, and the diagonal R how large each score may be.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from statecache.arrays import Array, Floats, Tokens, namespace
from statecache.engine.interface import Stream

# A token's score is a sum over its places, and only one of those is the answer. So it is divided by
# a power of their count, between the sum (0) and the mean (1).
AVERAGING = 0.75
GAIN = 3.0  # the final norm bounds the logits, which a sure choice must be able to exceed
MIN_MASS = 1e-6  # 0 pads


def token_masses(chunks: Sequence[Sequence[int]], strength: Sequence[float]) -> dict[int, float]:
    """Each token's count over the chunks, weighted by their strengths."""
    masses: dict[int, float] = {}
    for tokens, share in zip(chunks, strength, strict=True):
        for token in tokens:
            masses[token] = masses.get(token, 0.0) + share
    return masses


def spreads(mass: Array) -> Array:
    """R: a token of little mass is expected to add little."""
    xp = namespace(mass)
    return xp.sqrt(mass * xp.clip(mass, max=1))


def scales(mass: Array) -> Array:
    """From s to what decoding takes for logits."""
    return GAIN / namespace(mass).clip(mass, min=MIN_MASS) ** AVERAGING


class Unmixer:
    """With A·Aᵀ = R·G·R, Woodbury's identity makes the work linear in the count of tokens."""

    def __init__(self, head: NDArray[Any], masses: Mapping[int, float], ridge: float) -> None:
        """`head` has the output embeddings."""
        self._tokens, mass = np.array([*masses]), np.array([*masses.values()])
        embeddings = head[self._tokens].astype(np.float64)  # the identity subtracts near equals
        self._spread, self._scale = spreads(mass), spreads(mass) * scales(mass) / ridge
        A = self._spread[:, None] * embeddings[:, embeddings.any(0)] / head.shape[1] ** 0.5
        self._A, self._inner = A, np.linalg.inv(A.T @ A + ridge * np.eye(A.shape[1]))

    def __call__(self, logits: Floats) -> Floats:
        """Minus infinity for a token that has no mass."""
        weighed = logits[..., self._tokens] * self._spread
        solved = weighed - weighed @ self._A @ self._inner @ self._A.T
        scores = np.full_like(logits, -np.inf)
        scores[..., self._tokens] = solved * self._scale
        return scores


@dataclass(frozen=True)
class UnmixedStream:
    stream: Stream
    unmix: Unmixer

    def feed(self, tokens: Tokens, last: int = 1) -> Floats:
        return self.unmix(self.stream.feed(tokens, last))

    def fork(self) -> "UnmixedStream":
        return UnmixedStream(self.stream.fork(), self.unmix)

    def summary(self) -> Floats:
        return self.stream.summary()
