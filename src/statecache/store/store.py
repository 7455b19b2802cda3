"""A store's folder: finding it, opening it to read, and holding it to write."""

import fcntl
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from statecache.config import CodecName
from statecache.errors import DamagedStoreError, InputError, LockedError, NoStoreError
from statecache.files import atomic_write, sync_to_disk
from statecache.store.catalog import Catalog
from statecache.store.chunks import Chunks
from statecache.store.documents import Documents
from statecache.store.shards import Shards
from statecache.store.vectors import Vectors
from statecache.store.words import Words

if TYPE_CHECKING:
    from statecache.store.nearest import Nearest

DEFAULT_NAME = ".statecache"
CATALOG, LOCK, SHARDS, MODEL_COPY = "catalog.sqlite", "lock", "shards", "builtin-model"

Warn = Callable[[str], None]


class Pinned(msgspec.Struct, frozen=True):
    """A model or an embedder: what it was called, where it lay, and what it is."""

    name: str
    folder: str
    digest: str


class Makeup(msgspec.Struct, frozen=True):
    """All that shaped the store's chunks, vectors and states."""

    model: Pinned
    embedder: Pinned | None
    chunk_tokens: int
    codec: CodecName
    prefix: str
    separator: str


def default_store() -> Path:
    """The nearest store at or above the working folder, else a new one in it."""
    here = Path.cwd()
    candidates = (folder / DEFAULT_NAME for folder in (here, *here.parents))
    return next(filter(Path.is_dir, candidates), here / DEFAULT_NAME)


def has_store(folder: Path) -> bool:
    catalog = folder / CATALOG
    if catalog.is_file():
        with closing(Catalog(catalog.resolve(), writer=False)) as opened:
            if opened.format:  # 0 if a run was killed while creating it
                return True
    if (folder / SHARDS).is_dir() and (folder / LOCK).exists():
        raise DamagedStoreError(f"{folder} has lost its catalog: delete it and encode again")
    return False


def require_store(folder: Path) -> None:
    if not has_store(folder):
        raise NoStoreError(f"no store at {folder}: run `statecache encode PATH`, or give --store")


class Store:
    def __init__(self, folder: Path, warn: Warn, *, writer: bool) -> None:
        self.folder, self._warn = folder, warn
        self.model_copy = folder / MODEL_COPY
        self.catalog = Catalog(folder / CATALOG, writer=writer)
        self.transaction = self.catalog.transaction
        self.words = Words(self.catalog)
        self.documents = Documents(self.catalog, self.words)
        self.chunks = Chunks(self.catalog)
        self.shards = Shards(self.catalog, folder / SHARDS)
        self.vectors = Vectors(self.catalog, folder)

    @classmethod
    @contextmanager
    def reading(cls, folder: Path, warn: Warn) -> Iterator["Store"]:
        require_store(folder)
        with closing(cls(folder.resolve(), warn, writer=False)) as store:
            yield store

    @classmethod
    @contextmanager
    def writing(cls, folder: Path, warn: Warn) -> Iterator["Store"]:
        """Hold the lock, which the kernel releases however we end. The store may be new."""
        folder = folder.resolve()
        if not has_store(folder) and not _is_free(folder):
            raise InputError(f"{folder} is in use and is not a store: give --store a new folder")
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / LOCK).open("ab") as lock:  # NFS locks only a file that is open to write
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise LockedError(f"another run is writing to {folder}: try again later") from None
            with closing(cls(folder, warn, writer=True)) as store:
                yield store

    def close(self) -> None:
        self.catalog.close()

    @cached_property
    def nearest(self) -> "Nearest":
        from statecache.store.nearest import Nearest  # `status` should not wait for numpy

        return Nearest(self.vectors, self._warn)

    def create(self, makeup: Makeup, model_to_copy: Path | None) -> None:
        with atomic_write(self.folder / ".gitignore") as file:
            file.write(b"*\n")
        if model_to_copy:
            self.model_copy.mkdir(exist_ok=True)
            for path in model_to_copy.iterdir():
                with path.open("rb") as original, atomic_write(self.model_copy / path.name) as copy:
                    shutil.copyfileobj(original, copy)
        self.catalog.create({"makeup": msgspec.to_builtins(makeup)})
        sync_to_disk(self.folder.parent)

    def makeup(self) -> Makeup:
        with self.transaction():
            return msgspec.convert(self.catalog.fact("makeup"), Makeup)

    def set_makeup(self, makeup: Makeup) -> None:
        self.catalog.set_fact("makeup", msgspec.to_builtins(makeup))

    def disk_bytes(self) -> tuple[int, int]:
        """The size of the catalog with the vector indexes, and of everything."""
        index = total = 0
        for path in self.folder.rglob("*"):
            try:
                size = path.stat().st_size if path.is_file() else 0
            except FileNotFoundError:  # a writer has just deleted it
                continue
            total += size
            index += size if path.parent == self.folder else 0
        return index, total


def _is_free(folder: Path) -> bool:
    """Absent, empty, or holding only what a run that was killed while creating a store leaves."""
    if not folder.is_dir():
        return not folder.exists()
    names = {path.name for path in folder.iterdir()} - {"lost+found"}  # a fresh disk has that
    ours = (LOCK, CATALOG, MODEL_COPY, ".gitignore")
    begun = names == {LOCK} or {LOCK, CATALOG} <= names
    return not names or (begun and all(name.startswith(ours) for name in names))
