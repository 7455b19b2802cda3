"""Filling shards, and writing each while the model reads on."""

import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from statecache.store.catalog import COMMIT_EVERY_S
from statecache.store.shard_files import Arrays, Written, size_of, write_shard
from statecache.store.shards import Shards

SHARD_BYTES = 64 * 2**20
SHARD_SECONDS = 2 * COMMIT_EVERY_S


class ShardWriter:
    """One shard fills while the one before is written. Only the caller's thread commits."""

    def __init__(self, shards: Shards, about: Mapping[str, str]) -> None:
        self._shards, self._about = shards, about
        self._thread = ThreadPoolExecutor(1)
        self._states: dict[str, Arrays] = {}
        self._summaries: dict[str, bytes] = {}
        self._begun = time.monotonic()
        self._in_flight: tuple[Future[Written], dict[str, bytes]] | None = None

    def add(self, key: str, arrays: Arrays, summary: bytes) -> None:
        self._states[key], self._summaries[key] = arrays, summary
        is_full = (len(self._states) + 1) * size_of(arrays) > SHARD_BYTES
        if is_full or time.monotonic() - self._begun > SHARD_SECONDS:
            self._send()
        elif self._in_flight and self._in_flight[0].done():
            self._commit()

    def close(self) -> None:
        """Commits all that was added, so call it after Ctrl-C too."""
        with self._thread:
            self._send()
            self._commit()

    def _send(self) -> None:
        self._commit()
        states, summaries = self._states, self._summaries
        self._states, self._summaries, self._begun = {}, {}, time.monotonic()
        if states:
            writing = self._thread.submit(write_shard, self._shards.folder, states, self._about)
            self._in_flight = writing, summaries

    def _commit(self) -> None:
        if self._in_flight:
            writing, summaries = self._in_flight
            written = writing.result()
            self._in_flight = None
            self._shards.commit(written, summaries)
