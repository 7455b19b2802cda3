"""The SQLite catalog. Its transactions are the store's only commit points."""

import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from statecache.errors import (
    DamagedStoreError,
    IncompatibleError,
    InputError,
    LockedError,
    StatecacheError,
)
from statecache.files import bytes_digest

if TYPE_CHECKING:
    from statecache.arrays import Ids

FORMAT = 2
APPLICATION_ID = int.from_bytes(b"stca")
COMMIT_EVERY_S = 2.0
BUSY_TIMEOUT_S = 60.0
# A writer that waits for readers to leave keeps new ones out, so it waits in short turns.
WRITER_TIMEOUT_S = 0.5
PAGES_FREED_AT_ONCE = 4096
START_AFRESH = "move the store aside, then run `statecache encode` with its sources"


class DamagedCatalogError(DamagedStoreError):
    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(
            f"{path} is damaged ({reason}): try `statecache repair`; if that fails, {START_AFRESH}"
        )
        self.reason = str(reason)


def require_sqlite(*, writer: bool) -> None:
    # The first has RETURNING, and the second FILTER.
    minimum, use = ((3, 35), "writing") if writer else ((3, 30), "reading")
    if sqlite3.sqlite_version_info < minimum:
        raise StatecacheError(
            f"this Python has SQLite {sqlite3.sqlite_version}, and {use} a store needs "
            f"{minimum[0]}.{minimum[1]} or later: upgrade SQLite, or use a Python from uv or conda"
        )


def _path_matches(path: bytes, glob: bytes) -> bool:
    return fnmatchcase(os.fsdecode(path), os.fsdecode(glob))


class Catalog:
    def __init__(self, path: Path, *, writer: bool, is_private: bool = False) -> None:
        self.path = path
        self._began, self._has_changed = 0.0, False
        with self._explaining_errors():
            # Readers too ask for write access, only so that SQLite can roll back a killed writer;
            # where it is denied, SQLite opens the file read-only.
            self._connection = sqlite3.connect(
                "" if is_private else f"{path.as_uri()}?mode={'rwc' if writer else 'rw'}",
                uri=True,
                isolation_level=None,
                check_same_thread=False,  # threads that share a store take turns
                timeout=WRITER_TIMEOUT_S if writer else BUSY_TIMEOUT_S,
            )
            self._stat = None if is_private else path.stat()
            is_ours = self.value("PRAGMA application_id") == APPLICATION_ID
            if not is_ours and self.value("SELECT count(*) FROM sqlite_master"):
                raise InputError(f"{path} is another program's: give --store a new folder")
            self.execute("PRAGMA foreign_keys = ON")
            if not is_private:
                self.execute("PRAGMA cache_spill = OFF")  # a spill would shut readers out
                self.execute("PRAGMA synchronous = EXTRA")  # the journal's removal is the commit
                self.execute("PRAGMA fullfsync = ON")  # macOS's fsync stops at the drive's cache
            self._connection.create_function("checksum", 1, bytes_digest, deterministic=True)
            self._connection.create_function("fnmatch", 2, _path_matches, deterministic=True)
        if self.format > FORMAT:
            raise IncompatibleError(
                f"{path.parent} has format {self.format}, and this statecache reads up to "
                f"{FORMAT}: upgrade statecache"
            )

    @classmethod
    def private(cls, path: Path) -> "closing[Catalog]":
        """An empty temporary catalog in place of the one at `path`. It blocks no other process."""
        return closing(cls(path, writer=True, is_private=True))

    @property
    def format(self) -> int:
        """0 until it is created. A migration or a new snapshot changes it under a reader."""
        with self._explaining_errors():
            return int(self.value("PRAGMA user_version"))

    def is_at(self, folder: Path) -> bool:
        """Whether the catalog there is still the very file that is open."""
        there = folder / self.path.name
        return bool(self._stat and there.exists() and os.path.samestat(there.stat(), self._stat))

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def creating(self) -> Iterator[None]:
        """The first transaction, which also makes the tables."""
        schema = Path(__file__).with_name("schema.sql").read_text(encoding="utf-8")
        with self._explaining_errors():
            self._connection.executescript(f"PRAGMA auto_vacuum = INCREMENTAL; BEGIN; {schema}")
            self.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            self.execute(f"PRAGMA user_version = {FORMAT}")
            yield
            self._commit()

    def copy_from(self, other: "Catalog") -> None:
        """Replace the contents with those of `other`, in one commit."""
        deadline = time.monotonic() + BUSY_TIMEOUT_S

        def stop_waiting(status: int, *_pages: int) -> None:
            if status == sqlite3.SQLITE_BUSY and time.monotonic() > deadline:
                raise LockedError(f"another program holds {self.path}: close it")

        with self._explaining_errors():
            self.execute("PRAGMA cache_spill = ON")  # or all of it would wait in memory
            other._connection.backup(self._connection, progress=stop_waiting)
            if self._stat:  # it is not private
                self.execute("PRAGMA cache_spill = OFF")

    def vacuum(self) -> None:
        """Rewrite every page. Even `secure_delete` leaves copies of the rows that once moved."""
        with self._explaining_errors():
            self.execute("VACUUM")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All that is read inside belongs to one commit, and all that is written makes one."""
        with self._explaining_errors():
            self._begin()
            try:
                yield
                self._commit()
            finally:
                self._connection.rollback()
                self._has_changed = False

    def commit_if_due(self) -> None:
        """Split a long transaction, at a point where the catalog is consistent."""
        if time.monotonic() - self._began > COMMIT_EVERY_S:
            self._commit()
            self._begin()

    def execute(self, sql: str, *parameters: object) -> sqlite3.Cursor:
        return self._connection.execute(sql, parameters)

    def execute_many(self, sql: str, rows: Iterable[tuple[object, ...]]) -> None:
        self._connection.executemany(sql, rows)

    def rows(self, sql: str, *parameters: object) -> list[Any]:
        return self.execute(sql, *parameters).fetchall()

    def column(self, sql: str, *parameters: object) -> list[Any]:
        return [row[0] for row in self.execute(sql, *parameters)]

    def value(self, sql: str, *parameters: object) -> Any:
        return next(iter(self.column(sql, *parameters)), None)

    def ids(self, sql: str, *parameters: object) -> "Ids":
        """The column `id` of a query. It comes as one string, which spares a tuple for each row."""
        import numpy as np  # `status` should not wait for it

        joined = self.value(f"SELECT group_concat(id) FROM ({sql})", *parameters)
        return np.fromstring(joined or "", np.int64, sep=",")

    def fact(self, name: str) -> Any:
        return json.loads(self.value("SELECT json FROM facts WHERE name = ?", name) or "null")

    def set_fact(self, name: str, value: object) -> None:
        self.execute("REPLACE INTO facts VALUES (?, ?)", name, json.dumps(value))

    def note_change(self) -> None:
        """The next commit changes what a query can see."""
        self._has_changed = True

    def changed_ns(self) -> int:
        """When the last such commit was made. It rises, whatever the clock does."""
        return self.fact("changed_ns") or 0

    def free_share(self) -> float:
        return self.value("PRAGMA freelist_count") / self.value("PRAGMA page_count")

    def release_free_pages(self) -> None:
        while self.value("PRAGMA freelist_count"):
            for _ in range(min(PAGES_FREED_AT_ONCE, self.value("PRAGMA freelist_count"))):
                self.execute("PRAGMA incremental_vacuum(1)")  # Python steps it only once
            self.commit_if_due()

    def _begin(self) -> None:
        self.execute("BEGIN")
        self._began = time.monotonic()

    def _commit(self) -> None:
        if self._has_changed:
            self.set_fact("changed_ns", max(time.time_ns(), self.changed_ns() + 1))
            self._has_changed = False
        deadline = time.monotonic() + BUSY_TIMEOUT_S
        while True:
            try:
                return self._connection.commit()
            except sqlite3.OperationalError as error:
                if error.sqlite_errorname != "SQLITE_BUSY" or time.monotonic() > deadline:
                    raise

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            name = getattr(error, "sqlite_errorname", "")
            if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                raise DamagedCatalogError(self.path, error) from error
            if name.startswith("SQLITE_BUSY"):
                raise LockedError(f"another program holds {self.path}: close it") from error
            if name == "SQLITE_READONLY_ROLLBACK":
                raise DamagedStoreError(
                    f"a writer of {self.path} was killed: run `statecache repair` as a user who "
                    "may write there, which undoes its unfinished work"
                ) from error
            raise StatecacheError(
                f"cannot use {self.path} ({error}): check its permissions and the free space"
            ) from error


class Tables:
    """The base of the classes that each hold the queries of a few tables."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._store = catalog, catalog.path.parent
