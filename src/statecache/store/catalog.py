"""The SQLite catalog. Its transactions are the store's only commit points."""

import json
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from statecache.errors import (
    DamagedStoreError,
    IncompatibleError,
    InputError,
    LockedError,
    StatecacheError,
)

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"stca")
COMMIT_EVERY_S = 2.0
PATIENCE_S = 60.0
# A writer that waits for readers to leave keeps new ones out, so it waits in short turns.
WRITER_TURN_S = 0.5


class Catalog:
    def __init__(self, path: Path, *, writer: bool) -> None:
        self.path = path
        self._began = 0.0
        with self._explaining_errors():
            # Readers too ask for write access, only so that SQLite can roll back a killed writer;
            # where it is denied, SQLite opens the file read-only.
            self._connection = sqlite3.connect(
                f"{path.as_uri()}?mode={'rwc' if writer else 'rw'}",
                uri=True,
                isolation_level=None,
                timeout=WRITER_TURN_S if writer else PATIENCE_S,
            )
            self.format: int = self.value("PRAGMA user_version")  # 0 until it is created
            if (
                self.value("PRAGMA page_count")
                and self.value("PRAGMA application_id") != APPLICATION_ID
            ):
                raise InputError(f"{path} is another program's: give --store a new folder")
            self.execute("PRAGMA foreign_keys = ON")
            self.execute("PRAGMA cache_spill = OFF")  # a spill would shut readers out
            self.execute("PRAGMA synchronous = EXTRA")  # the journal's removal is the commit
        if self.format > FORMAT:
            raise IncompatibleError(
                f"{path.parent} has format {self.format}, and this statecache reads up to "
                f"{FORMAT}: upgrade statecache"
            )

    def close(self) -> None:
        self._connection.close()

    def create(self, facts: dict[str, Any]) -> None:
        schema = Path(__file__).with_name("schema.sql").read_text(encoding="utf-8")
        with self._explaining_errors():
            self._connection.executescript(f"BEGIN; {schema}")
            self.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            self.execute(f"PRAGMA user_version = {FORMAT}")
            for name, value in facts.items():
                self.set_fact(name, value)
            self._commit()
        self.format = FORMAT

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

    def fact(self, name: str) -> Any:
        return json.loads(self.value("SELECT json FROM facts WHERE name = ?", name) or "null")

    def set_fact(self, name: str, value: object) -> None:
        self.execute("REPLACE INTO facts VALUES (?, ?)", name, json.dumps(value))

    def _begin(self) -> None:
        self.execute("BEGIN")
        self._began = time.monotonic()

    def _commit(self) -> None:
        deadline = time.monotonic() + PATIENCE_S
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
                raise DamagedStoreError(
                    f"{self.path} is damaged ({error}): delete the store and encode again"
                ) from error
            if name.startswith("SQLITE_BUSY"):
                raise LockedError(f"another program holds {self.path}: close it") from error
            if name == "SQLITE_READONLY_ROLLBACK":
                raise DamagedStoreError(
                    f"a writer of {self.path} was killed: run `statecache status` as a user who "
                    "may write there, which undoes its unfinished work"
                ) from error
            raise StatecacheError(
                f"cannot use {self.path} ({error}): check its permissions and the free space"
            ) from error
