"""The files that the catalog lists, and those that lie in the store without being listed."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from statecache.files import copy_file, digest, file_digest
from statecache.store.catalog import Tables
from statecache.store.location import GITIGNORE, MODELS, PIPED, SHARDS

# Nothing else is ever deleted, whatever a user keeps in the folder.
_OUR_FILES = (
    f"{SHARDS}/*.safetensors*",
    "index-*.faiss*",
    *(f"{top}/{'[0-9a-f]' * 16}{rest}" for top in (MODELS, PIPED) for rest in ("", "/**/*")),
    f"{GITIGNORE}.*.tmp",
)


class StoreFile(NamedTuple):
    path: str  # relative to the store
    bytes: int
    checksum: str

    @property
    def is_derived(self) -> bool:
        """Whether it can be made again from the catalog."""
        return not self.path.startswith((MODELS, PIPED))

    def fault(self, store: Path, *, deep: bool) -> str | None:
        """What is wrong with it. An unreadable file raises, as it may be intact."""
        try:
            if (size := (store / self.path).stat().st_size) != self.bytes:
                return f"has {size:,} bytes, not {self.bytes:,}"
            if deep and file_digest(store / self.path) != self.checksum:
                return "does not match its checksum"
        except FileNotFoundError:
            return "is missing"
        return None


class Inventory(Tables):
    def listed(self) -> list[StoreFile]:
        return [StoreFile(*row) for row in self._catalog.rows("SELECT * FROM listed_files")]

    def is_listed(self, file: StoreFile) -> bool:
        return bool(self._catalog.value("SELECT 1 FROM listed_files WHERE path = ?", file.path))

    def unlist(self, file: StoreFile) -> None:
        """A shard takes its states along."""
        self._catalog.execute("DELETE FROM indexes WHERE name = ?", file.path)
        sql = f"DELETE FROM shards WHERE '{SHARDS}/' || name = ?"
        if self._catalog.execute(sql, file.path).rowcount:
            self._catalog.note_change()

    def copy_in(self, files: Mapping[str, Path], under: str = MODELS) -> list[StoreFile]:
        """Copy files, by their new names, to a folder that is named by its contents."""
        sums = {name: file_digest(path) for name, path in files.items()}
        folder, copies = f"{under}/{digest(*sorted(sums.items()))[:16]}", []
        for name, path in files.items():
            copies.append(StoreFile(f"{folder}/{name}", path.stat().st_size, sums[name]))
            if copies[-1].fault(self._store, deep=True):
                copy_file(path, self._store / copies[-1].path)
        return copies

    def list_copies(self, copies: Iterable[StoreFile]) -> None:
        self._catalog.execute_many("REPLACE INTO copies VALUES (?, ?, ?)", copies)

    def unlist_models_but(self, in_use: Iterable[str]) -> None:
        folders = tuple(f"{folder}/" for folder in (PIPED, *in_use))
        for path in self._catalog.column("SELECT path FROM copies"):
            if not path.startswith(folders):
                self._catalog.execute("DELETE FROM copies WHERE path = ?", path)

    def delete_unlisted(self) -> None:
        """Only the writer may, and only after the commit that unlisted them."""
        with self._catalog.transaction():
            kept = {file.path for file in self.listed()}
        found = [path for glob in _OUR_FILES for path in self._store.glob(glob)]
        for path in sorted(found, reverse=True):  # a folder's contents come before it
            if str(path.relative_to(self._store)) in kept:
                continue
            if not path.is_dir():
                path.unlink()
            elif not any(path.iterdir()):
                path.rmdir()
