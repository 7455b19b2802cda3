"""A stream whose logits are rid of their crosstalk (compose/unmixing.py)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from statecache.arrays import Floats, Tokens
from statecache.compose.unmixing import scales, spreads
from statecache.engine.interface import Stream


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
