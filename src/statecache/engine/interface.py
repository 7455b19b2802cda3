"""What the rest of statecache asks of a forward pass."""

from collections.abc import Sequence
from typing import Protocol

from statecache.model.state import Floats, State

Tokens = Sequence[int]


class Stream(Protocol):
    """One sequence being continued. Its state stays where the engine computes."""

    def feed(self, tokens: Tokens, last: int = 1) -> Floats:
        """Read `tokens`; return the logits after each of the `last` ones, (last, vocab_size)."""


class Engine(Protocol):
    @property
    def backend(self) -> str:
        """`reference` or `native`."""

    def read(self, batch: Sequence[Tokens], starts: Sequence[State]) -> list[State]:
        """The state after each sequence, read from its start, which is left as it was.

        Sequences may differ in length, but none is empty.
        """

    def stream(self, start: State) -> Stream:
        """Continue from `start`. The stream may overwrite its arrays, to save a copy."""
