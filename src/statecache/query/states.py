"""Loading chunks' states from the store, and encoding those that are missing or damaged."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from cachetools import LRUCache

from statecache.arrays import Floats
from statecache.codec.auto import Auto
from statecache.codec.calibration import Coded
from statecache.codec.packing import calibration_of, view_as_state, with_parts
from statecache.engine.chunk_encoder import ChunkEncoder
from statecache.engine.interface import EncodedChunk
from statecache.errors import DamagedStoreError, IncompatibleError, MissError
from statecache.model.state import Packed, State, zero_state
from statecache.progress import Reporter, counted
from statecache.settings import OnMiss
from statecache.store.calibrations import CalibrationRecord
from statecache.store.chunks import Chunk
from statecache.store.shard_files import MappedState, size_of
from statecache.store.shards import PREFIX_KEY
from statecache.store.store import Store

REPAIR = "check the store's permissions, or run `statecache repair`"
REMEMBERED_USES = 4096

_NO_SUMMARY = np.empty(0, np.float32)  # a stored state's is in the catalog


@dataclass
class Misses:
    """One question's cache misses."""

    keys: set[str] = field(default_factory=set)  # of the states that the store lacked
    tokens_read: int = 0


class StateLoader:
    """Has an LRU cache of the states that it encoded, of at most `keep_states` bytes."""

    def __init__(
        self, store: Store, encoder: ChunkEncoder, reporter: Reporter, keeps_stored: bool = False
    ) -> None:
        """With `keeps_stored` it caches stored states too, which saves reading and checksums."""
        self._store, self._encoder, self._reporter = store, encoder, reporter
        self._kept = LRUCache[str, EncodedChunk](encoder.settings.keep_states, _size_of)
        self._keeps_stored, self._used = keeps_stored, LRUCache[str, bool](REMEMBERED_USES)
        self._prefix: State | None = None
        self._checkers = ThreadPoolExecutor(encoder.settings.threads)
        self._calibrated: CalibrationRecord | None = None
        self._can_decode = True  # not while the calibration is damaged
        with store.transaction():
            self._follow_calibration()

    def prefix(self, misses: Misses) -> State:
        """Read-only, as it is shared, so that a stream copies it."""
        if self._prefix is None:
            if not self._encoder.prompts.prefix:
                self._prefix = zero_state(self._encoder.model.config)
            elif stored := self._load_intact([PREFIX_KEY]).get(PREFIX_KEY):
                self._prefix = view_as_state(stored)
            else:
                self._load_chunk_engine()
                self._prefix = self._encoder.read_prefix()
                misses.keys.add(PREFIX_KEY)
                misses.tokens_read += len(self._encoder.prompts.prefix)
            for array in self._prefix.recurrent or ():
                array.flags.writeable = False
        return self._prefix

    def usable(self, chunks: Sequence[Chunk], policy: OnMiss) -> list[bool]:
        """Which of them `policy` lets a query use."""
        if policy == "encode":
            return [True] * len(chunks)
        intact = self._load_intact(chunk.state_key for chunk in chunks)
        missing = [chunk for chunk in chunks if chunk.state_key not in intact]
        if missing and policy == "fail":
            first = missing[0]
            remedy = "raise --max-state-size" if first.capped else "run `statecache encode`"
            if first.cached:
                raise DamagedStoreError(f"the state of chunk {first.id} is damaged: {REPAIR}")
            raise MissError(f"chunk {first.id} of {first.origin.path} has no state: {remedy}")
        if missing:
            self._reporter.warn(f"skipped {counted(len(missing), 'chunk')} with no state")
        return [chunk.state_key in intact for chunk in chunks]

    def packed(self, chunks: Sequence[Chunk], misses: Misses, *, on_host: bool) -> list[Packed]:
        """Without `on_host`, some may be the engine's own copies on its device."""
        keys, engine = dict.fromkeys(chunk.state_key for chunk in chunks), self._encoder.engine
        found = {} if on_host else {key: kept for key in keys if (kept := engine.resident(key))}
        stored = self._load_intact(
            key for key in keys if key not in found and key not in self._kept
        )
        stored = {key: self._decoded(it, self._encoder.auto) for key, it in stored.items()}
        found = {key: it for key, it in (found | stored).items() if self._is_current(it)}
        read = self._read([chunk for chunk in chunks if chunk.state_key not in found], misses)
        for key, packed in stored.items() if self._keeps_stored else ():
            if self._used.get(key):  # a copy takes longer than a use, and most are used once
                self._keep(key, EncodedChunk(_copied(packed), _NO_SUMMARY))
            self._used[key] = True
        return [found.get(chunk.state_key) or read[chunk.state_key].packed for chunk in chunks]

    def summaries(self, chunks: Sequence[Chunk], misses: Misses) -> Floats:
        """(chunks, d_model). They are in the catalog, so no state is loaded."""
        with self._store.transaction():
            stored = self._store.shards.summaries({chunk.state_key for chunk in chunks})
        found = {key: np.frombuffer(summary, np.float32) for key, summary in stored.items()}
        lacking = [chunk for chunk in chunks if chunk.state_key not in found]
        for key in (chunk.state_key for chunk in lacking):
            if key in self._kept and self._kept[key].summary is _NO_SUMMARY:
                del self._kept[key]
        read = self._read(lacking, misses)
        found |= {key: encoded.summary for key, encoded in read.items()}
        return np.stack([found[chunk.state_key] for chunk in chunks])

    def _decoded(self, packed: Packed, auto: Auto) -> Packed:
        """As to its keys and values. Mamba-2 states are added up while they are coded."""
        return auto.kv.decode(packed, self._encoder.settings.threads) if auto.kv else packed

    def _is_current(self, packed: Packed) -> bool:
        """The calibration may have changed since it was loaded or read."""
        return calibration_of(packed) is self._encoder.auto.recurrent

    def _keep(self, key: str, encoded: EncodedChunk) -> None:
        if self._is_current(encoded.packed) and _size_of(encoded) <= self._kept.maxsize:
            self._kept[key] = encoded

    def _follow_calibration(self) -> None:
        """A running `encode` may calibrate the codec after a query has begun."""
        if (current := self._store.calibrations.current()) != self._calibrated:
            self._calibrated, self._encoder.auto, self._can_decode = current, Auto(), True
            self._kept.clear()
            try:
                self._encoder.auto = Auto.from_bytes(self._store.calibrations.read())
            except DamagedStoreError as error:  # its states are then misses
                self._can_decode = False
                self._reporter.warn(str(error))

    def _load_intact(self, keys: Iterable[str]) -> dict[str, Packed]:
        with self._store.transaction():
            mapped = self._store.shards.map(set(keys))
            self._follow_calibration()
        intact: dict[str, Packed] = {}
        recurrent = self._encoder.auto.recurrent
        for state, is_intact in zip(
            mapped, self._checkers.map(MappedState.is_intact, mapped), strict=True
        ):
            if not is_intact:
                self._reporter.warn(f"a state in {state.path} is unreadable or damaged: {REPAIR}")
            elif state.key == PREFIX_KEY:  # the one state that no codec has packed
                intact[state.key] = state.arrays
            elif self._can_decode:
                intact[state.key] = Coded(recurrent, state.arrays) if recurrent else state.arrays
        return intact

    def _load_chunk_engine(self) -> None:
        """A query stores no state, so it can answer where the store's precision cannot run."""
        try:
            _ = self._encoder.chunk_engine
        except IncompatibleError:
            self._encoder.chunk_engine = self._encoder.engine
            self._reporter.warn(
                f"this machine cannot make states in {self._encoder.precision}, as the store's "
                "were, so answers from chunks without a state may differ a little"
            )

    def _read(self, chunks: Sequence[Chunk], misses: Misses) -> dict[str, EncodedChunk]:
        by_key = {chunk.state_key: chunk for chunk in chunks}
        encodings = {key: self._kept[key] for key in by_key if key in self._kept}
        if unread := [chunk for key, chunk in by_key.items() if key not in encodings]:
            if pending := sum(not (chunk.cached or chunk.capped) for chunk in unread):
                self._reporter.warn(
                    f"{counted(pending, 'chunk')} had no state yet and had to be read: "
                    "run `statecache encode`, or let it finish"
                )
            self._load_chunk_engine()
            wanted = ((it.state_key, self._encoder.prompts.chunk(it.full_text)) for it in unread)
            # Another question may follow a new calibration while this one waits for the model.
            prefix, auto = self.prefix(misses), self._encoder.auto
            for key, tokens, encoded in self._encoder.read_chunks(wanted, prefix):
                encodings[key] = encoded._replace(packed=self._decoded(encoded.packed, auto))
                if auto is self._encoder.auto:
                    self._keep(key, encodings[key])
                misses.keys.add(key)
                misses.tokens_read += len(tokens)
        return encodings


def _size_of(encoded: EncodedChunk) -> int:
    return size_of(encoded.packed)


def _copied(packed: Packed) -> Packed:
    """A view would keep its shard on the disk after `gc`."""
    return with_parts(packed, {name: part.copy() for name, part in packed.items()})
