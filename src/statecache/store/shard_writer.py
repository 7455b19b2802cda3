"""Writing shards: new ones while the model reads on, and merged ones in place of wasteful ones."""

import time
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from statecache.store.catalog import COMMIT_EVERY_S
from statecache.store.shard_files import Arrays, WrittenShard, size_of, write_shard
from statecache.store.shards import Shards, Usage
from statecache.store.store import Store

SHARD_BYTES = 64 * 2**20
SHARD_SECONDS = 2 * COMMIT_EVERY_S
SMALL_SHARD_BYTES = SHARD_BYTES // 4


class ShardWriter:
    """One shard fills while the one before is written. Only the caller's thread commits."""

    def __init__(self, shards: Shards, about: Mapping[str, str]) -> None:
        self._shards, self._about = shards, about
        self._thread = ThreadPoolExecutor(1)
        self._states: dict[str, Arrays] = {}
        self._summaries: dict[str, bytes] = {}
        self._begun = time.monotonic()
        self._in_flight: tuple[Future[WrittenShard], dict[str, bytes]] | None = None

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


def wasteful_groups(usage: Mapping[str, Usage]) -> Iterator[list[str]]:
    """Shards that are small or partly dead, in groups whose live states fit in one."""
    groups: list[list[str]] = []
    room = 0
    for name, (live, dead) in usage.items():
        if dead or live < SMALL_SHARD_BYTES:
            if live > room:
                groups.append([])
                room = SHARD_BYTES
            groups[-1].append(name)
            room -= live
    return (group for group in groups if len(group) > 1 or usage[group[0]].dead_bytes)


def merge(store: Store, names: Collection[str]) -> int:
    """Replace these shards by one. Returns how many states were damaged, and so dropped."""
    listed = [state for name in names for state in store.shards.map_whole(name)]
    intact = {state.key: state.arrays for state in listed if state.is_intact()}
    about = store.about_states()
    written = write_shard(store.shards.folder, intact, about) if intact else None
    store.shards.commit_merged(names, written)
    for name in names:  # at once, as the disk may be nearly full
        (store.shards.folder / name).unlink(missing_ok=True)
    return len(listed) - len(intact)
