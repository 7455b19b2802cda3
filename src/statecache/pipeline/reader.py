"""Naming the states of a model, and making them."""

from collections.abc import Iterable, Iterator
from functools import cached_property

from statecache.codec.packing import Packed, pack
from statecache.config import Settings
from statecache.engine.choose import open_engine
from statecache.engine.interface import Engine, Tokens
from statecache.files import digest
from statecache.model.folder import Model
from statecache.model.state import State, zero_state
from statecache.model.tokenizer import Prompts

STATE_VERSION = 1  # raise it when a fix changes the states that the same tokens give
BATCH_TOKENS = 2048  # counting the padding that a GPU would add
BATCH_BYTES = 64 * 2**20


class Reader:
    """Reads chunks into packed states, for `encode` and for a query's cache misses alike."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model, self.settings = model, settings
        self.prompts = Prompts(model.tokenizer, settings)

    @cached_property
    def engine(self) -> Engine:
        return open_engine(self.model.weights, self.settings)

    def state_key(self, tokens: Tokens) -> str:
        """Back end and precision are left out, so a store made on a GPU serves on a laptop."""
        shaped_by = (STATE_VERSION, self.model.digest, self.prompts.prefix, self.settings.codec)
        return digest(*shaped_by, list(tokens))

    def read_prefix(self) -> State:
        zero = zero_state(self.model.config)
        return self.engine.read([self.prompts.prefix], [zero])[0] if self.prompts.prefix else zero

    def read_chunks(
        self, chunks: Iterable[tuple[str, Tokens]], prefix: State
    ) -> Iterator[tuple[str, Tokens, Packed]]:
        """Each (key, tokens) with its packed state, in order and in bounded memory."""
        most_chunks = max(1, BATCH_BYTES // prefix.ssm.nbytes)
        for batch in _batched(chunks, most_chunks):
            states = self.engine.read([tokens for _, tokens in batch], [prefix] * len(batch))
            for (key, tokens), state in zip(batch, states, strict=True):
                yield key, tokens, pack(state, self.settings.codec, self.settings.threads)


def _batched(chunks: Iterable[tuple[str, Tokens]], most: int) -> Iterator[list[tuple[str, Tokens]]]:
    batch: list[tuple[str, Tokens]] = []
    for chunk in chunks:
        batch.append(chunk)
        if len(batch) == most or len(batch) * max(len(t) for _, t in batch) >= BATCH_TOKENS:
            yield batch
            batch = []
    if batch:
        yield batch
