"""The catalog's record of the shards: which states there are, and where each lies."""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from statecache.store.catalog import Catalog

if TYPE_CHECKING:
    from statecache.store.shard_files import Stored, Written

PREFIX_KEY = "prefix"  # the state after the shared prefix, from which every chunk was read

_KEY_IS_GIVEN = "key IN (SELECT value FROM json_each(?))"


class Shards:
    def __init__(self, catalog: Catalog, folder: Path) -> None:
        self._catalog, self.folder = catalog, folder

    def expect_prefix(self, expected: bool) -> None:
        """Only the tokenizer knows whether there is one, and an idle `encode` does not load it."""
        self._catalog.set_fact("has_prefix", expected)

    def lacks_prefix(self) -> bool:
        held = self._catalog.value("SELECT 1 FROM states WHERE key = ?", PREFIX_KEY)
        return bool(self._catalog.fact("has_prefix")) and not held

    def pending(self, after_key: str, limit: int) -> list[tuple[str, str]]:
        """A page of (key, text) for the states that are still to be made."""
        sql = """
            SELECT state_key, text FROM texts
            WHERE state_key > ? AND state_key NOT IN (SELECT key FROM states)
            GROUP BY state_key ORDER BY state_key LIMIT ?"""
        with self._catalog.transaction():
            return self._catalog.rows(sql, after_key, limit)

    def count_pending(self) -> tuple[int, int]:
        """How many states are still to be made, and from how many tokens."""
        sql = """
            SELECT count(*), coalesce(sum(tokens), 0) FROM (
                SELECT tokens FROM texts WHERE state_key NOT IN (SELECT key FROM states)
                GROUP BY state_key)"""
        states, tokens = self._catalog.rows(sql)[0]
        return states, tokens

    def commit(self, shard: "Written", summaries: Mapping[str, bytes]) -> None:
        with self._catalog.transaction():
            row = (shard.name, shard.bytes, sum(size for _, size, _ in shard.states))
            self._catalog.execute("INSERT INTO shards VALUES (?, ?, ?)", *row)
            states = ((key, shard.name, size, checksum) for key, size, checksum in shard.states)
            self._catalog.execute_many("INSERT INTO states VALUES (?, ?, ?, ?)", states)
            self._catalog.execute_many("INSERT INTO summaries VALUES (?, ?)", summaries.items())

    def summaries(self, keys: Collection[str]) -> dict[str, bytes]:
        sql = f"SELECT key, residual FROM summaries WHERE {_KEY_IS_GIVEN}"
        return dict(self._catalog.rows(sql, json.dumps(list(keys))))

    def map(self, keys: Collection[str]) -> list["Stored"]:
        """Those of `keys` that are listed.

        Call it inside a transaction. The writer deletes a shard only after a commit, and cannot
        commit while a reader is inside, so the files are still there.
        """
        from statecache.store.shard_files import Stored, map_shard

        sql = f"SELECT key, shard, checksum FROM states WHERE {_KEY_IS_GIVEN}"
        listed = self._catalog.rows(sql, json.dumps(list(keys)))
        shards = {name: map_shard(self.folder / name, keys) for name in {row[1] for row in listed}}
        return [
            Stored(key, self.folder / name, expected, shards[name].get(key, {}))
            for key, name, expected in listed
        ]

    def tidy(self) -> None:
        """Forget states that no text needs or whose shard is gone; delete shards with none left."""
        # A folder that is there but out of reach must raise, or all its states would be forgotten.
        files = self.folder.iterdir() if os.path.lexists(self.folder) else ()
        size_by_name = {path.name: path.stat().st_size for path in files}
        with self._catalog.transaction():
            for name, size in self._catalog.rows("SELECT name, bytes FROM shards"):
                if size_by_name.get(name) != size:
                    self._catalog.execute("DELETE FROM shards WHERE name = ?", name)
            sql = "DELETE FROM states WHERE key != ? AND key NOT IN (SELECT state_key FROM texts)"
            self._catalog.execute(sql, PREFIX_KEY)
            self._catalog.execute("DELETE FROM shards WHERE name NOT IN (SELECT shard FROM states)")
            listed = self._catalog.column("SELECT name FROM shards")
        for name in size_by_name.keys() - listed:
            if ".safetensors" in name:
                (self.folder / name).unlink()
