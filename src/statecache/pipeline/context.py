"""What a question is read from: a composed state, and any chunks that are read as text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from statecache.codec.packing import Packed, unpack
from statecache.compose.mixing import compose
from statecache.model.state import Floats, Recurrent, State, zero_state
from statecache.pipeline.reader import Reader
from statecache.progress import Reporter
from statecache.store.shards import PREFIX_KEY, Stored

TEXT_METHODS = ("concat", "piconcat-r", "none")  # the baselines, which use no chunk's state


@dataclass
class Context:
    """Gathers the states of one question, and counts the tokens that they spare or cost."""

    reader: Reader
    stored: Mapping[str, Stored]
    reporter: Reporter
    reused_tokens: int = 0
    read_tokens: int = 0
    missed_keys: set[str] = field(default_factory=set)

    def prefix(self) -> State:
        length = len(self.reader.prompts.prefix)
        if not length:
            return zero_state(self.reader.model.config)
        if packed := self._sound(PREFIX_KEY):
            self.reused_tokens += length
            return unpack(packed)
        self.read_tokens += length
        return self.reader.read_prefix()

    def load(self, keys: Sequence[str], chunks: Sequence[list[int]], prefix: State) -> list[Packed]:
        """Each chunk's state: from the store if it is there and sound, or else encoded now."""
        packed = {key: state for key in set(keys) if (state := self._sound(key))}
        misses = {key: chunk for key, chunk in zip(keys, chunks, strict=True) if key not in packed}
        if unlisted := len(misses.keys() - self.stored.keys()):
            self.reporter.warn(
                f"{unlisted} of the chunks had no state yet, and were read: run `statecache encode`"
            )
        self.missed_keys = set(misses)
        self.read_tokens += sum(map(len, misses.values()))
        self.reused_tokens += sum(len(c) for k, c in zip(keys, chunks, strict=True) if k in packed)
        packed |= {key: state for key, _, state in self.reader.read_chunks(misses.items(), prefix)}
        return [packed[key] for key in keys]

    def compose(
        self, method: str, states: Sequence[Packed], relevance: Floats, prefix: State
    ) -> State:
        if not states:
            return prefix
        shared = prefix if self.reader.prompts.prefix else None
        return compose(method, states, relevance, shared, self.reader.settings.threads)

    def mean_over_rotations(self, chunks: Sequence[list[int]], prefix: State) -> State:
        """`piconcat-r`, the slow oracle that `picaso-r` approximates."""
        mean = zero_state(self.reader.model.config)
        for turn in range(len(chunks)):
            tokens = [token for chunk in (*chunks[turn:], *chunks[:turn]) for token in chunk]
            [state] = self.reader.engine.read([tokens], [prefix])
            share = np.float32(1 / len(chunks))
            mean = Recurrent(*(sum + share * part for sum, part in zip(mean, state, strict=True)))
            self.read_tokens += len(tokens)
        return mean

    def _sound(self, key: str) -> Packed | None:
        stored = self.stored.get(key)
        if stored is None or stored.is_sound():
            return stored.arrays if stored else None
        self.reporter.warn(
            f"a state in {stored.path} is missing or damaged, so its text was read: "
            "delete that file and run `statecache encode`"
        )
        return None
