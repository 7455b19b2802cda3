"""Naming the states of a model, and making them."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import tee

from statecache.arrays import Tokens
from statecache.codec.calibration import Calibration
from statecache.codec.packing import Codec
from statecache.config import Settings
from statecache.engine.interface import Engine, Reading
from statecache.engine.plan import engine_for
from statecache.files import digest
from statecache.model.folder import Model
from statecache.model.state import State, zero_state
from statecache.model.tokenizer import Prompts
from statecache.store.store import Store

STATE_VERSION = 1  # raise it when a fix changes the states that the same tokens give


def stored_calibration(store: Store) -> Calibration | None:
    """Inside a transaction. It raises if the calibration is damaged."""
    data = store.calibrations.read()
    return None if data is None else Calibration.from_bytes(data)


class Reader:
    """Reads chunks into packed states, for `encode` and for a query's cache misses alike."""

    def __init__(self, model: Model, settings: Settings, base: "Reader | None" = None) -> None:
        """It shares the engine of `base`."""
        self.model, self.settings, self._base = model, settings, base
        self.prompts = Prompts(model.tokenizer, settings)
        self.calibration: Calibration | None = None  # the store's, once a caller has loaded it

    @property
    def codec(self) -> Codec:
        named = self.settings.codec
        return self.calibration or ("int8" if named == "auto" else named)

    @cached_property
    def engine(self) -> Engine:
        return self._base.engine if self._base else engine_for(self.model, self.settings)

    def measure(self, text: str) -> tuple[int, str]:
        """A chunk's count of tokens, and its state's key.

        Back end and precision are left out, so a store made on a GPU serves on a laptop. So is the
        calibration, which comes after the keys: the store drops all states when that changes.
        """
        tokens = self.prompts.chunk(text)
        shaped_by = (STATE_VERSION, self.model.digest, self.prompts.prefix, self.settings.codec)
        return len(tokens), digest(*shaped_by, list(tokens))

    def read_prefix(self) -> State:
        zero = zero_state(self.model.config)
        return self.engine.read([self.prompts.prefix], [zero])[0] if self.prompts.prefix else zero

    def read_chunks(
        self, chunks: Iterable[tuple[str, Tokens]], prefix: State
    ) -> Iterator[tuple[str, Tokens, Reading]]:
        """Each (key, tokens) with its reading, in order and in bounded memory."""
        named, ahead = tee(chunks)
        readings = self.engine.encode((tokens for _, tokens in ahead), prefix, self.codec)
        for reading, (key, tokens) in zip(readings, named, strict=True):
            yield key, tokens, reading
