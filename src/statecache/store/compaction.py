"""Copying the live states out of shards, so that those can be deleted."""

from collections.abc import Collection, Iterator, Mapping

from statecache.store.shard_files import write_shard
from statecache.store.shard_writer import SHARD_BYTES
from statecache.store.shards import Usage
from statecache.store.store import Store

SMALL_SHARD_BYTES = SHARD_BYTES // 4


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
    sound = {state.key: state.arrays for state in listed if state.is_sound()}
    about = store.about_states()
    written = write_shard(store.shards.folder, sound, about) if sound else None
    store.shards.commit_merged(names, written)
    for name in names:  # at once, as the disk may be nearly full
        (store.shards.folder / name).unlink(missing_ok=True)
    return len(listed) - len(sound)
