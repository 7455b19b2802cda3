"""What a question is read from: a composed state, then any chunks that are read as text."""

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np

from statecache.codec.packing import Packed, unpack
from statecache.compose.mixing import Mixture, compose
from statecache.model.state import Floats, Recurrent, State, zero_state
from statecache.pipeline.reader import Reader
from statecache.progress import Reporter, counted
from statecache.store.chunks import Chunk
from statecache.store.shards import PREFIX_KEY, Stored

TEXT_METHODS = ("concat", "piconcat-r", "none")  # the baselines, which use no chunk's state


class Context:
    """Loads the states for one question, and counts the tokens that they spare or cost."""

    def __init__(
        self,
        reader: Reader,
        chunks: Sequence[Chunk],
        stored: Mapping[str, Stored],
        reporter: Reporter,
    ) -> None:
        """`chunks` are in composition order, the most relevant last."""
        self._reader, self._stored, self._reporter = reader, stored, reporter
        self._method = method = reader.settings.compose
        self.reused_tokens = self.read_tokens = 0
        self.missed_keys: set[str] = set()
        self.chunk_tokens = [reader.prompts.chunk(c.text) for c in chunks if method != "none"]

        composed = 0 if method in TEXT_METHODS else max(0, len(chunks) - reader.settings.reread)
        self._prefix = self._load_prefix()
        self._keys = [chunk.state_key for chunk in chunks[:composed]]
        self._states = self._load_states(self._keys)

    def compose(self, relevance: Floats) -> tuple[State | Mixture, list[int]]:
        """The state to start from, and the tokens to read before the question."""
        if self._method == "piconcat-r" and self.chunk_tokens:
            return self._mean_over_rotations(), []
        composed = len(self._states)
        as_text = list(chain(*self.chunk_tokens[composed:]))
        self.read_tokens += len(as_text)
        if not composed:
            return self._prefix, as_text
        prefix = self._prefix if self._reader.prompts.prefix else None
        start = compose(self._method, self._states, relevance[:composed], prefix, self._keys)
        return start, as_text

    def _load_prefix(self) -> State:
        length = len(self._reader.prompts.prefix)
        if packed := self._sound(PREFIX_KEY):
            self.reused_tokens += length
            return unpack(packed)
        self.read_tokens += length
        return self._reader.read_prefix()

    def _load_states(self, keys: Sequence[str]) -> list[Packed]:
        """From the store if they are there and sound, or else encoded now."""
        packed = {key: state for key in dict.fromkeys(keys) if (state := self._sound(key))}
        wanted = list(zip(keys, self.chunk_tokens, strict=False))
        misses = {key: tokens for key, tokens in wanted if key not in packed}
        if pending := len(misses.keys() - self._stored.keys()):
            self._reporter.warn(
                f"{counted(pending, 'chunk')} had no state yet and had to be read: "
                "run `statecache encode`"
            )
        self.missed_keys = set(misses)
        self.read_tokens += sum(map(len, misses.values()))
        self.reused_tokens += sum(len(tokens) for key, tokens in wanted if key in packed)
        for key, _, (state, _) in self._reader.read_chunks(misses.items(), self._prefix):
            packed[key] = state
        return [packed[key] for key in keys]

    def _sound(self, key: str) -> Packed | None:
        if self._method != "max" and (resident := self._reader.engine.resident(key)):
            return resident
        if key not in self._stored:
            return None
        if self._stored[key].is_sound():
            return self._stored[key].arrays
        self._reporter.warn(
            f"a state in {self._stored[key].path} is unreadable or damaged, so its text was read: "
            "check that file's permissions, or delete it and run `statecache encode`"
        )
        return None

    def _mean_over_rotations(self) -> State:
        """`piconcat-r`, the slow oracle that `picaso-r` approximates."""
        chunks, mean = self.chunk_tokens, zero_state(self._reader.model.config)
        share = np.float32(1 / len(chunks))
        for turn in range(len(chunks)):
            tokens = list(chain(*chunks[turn:], *chunks[:turn]))
            [state] = self._reader.engine.read([tokens], [self._prefix])
            mean = Recurrent(*(sum + share * part for sum, part in zip(mean, state, strict=True)))
            self.read_tokens += len(tokens)
        return mean
