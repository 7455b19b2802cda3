"""The user's cache folder: things that are slow to prepare and can always be made again."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

import platformdirs

from statecache.files import atomic_write, digest, signature, sync_to_disk


def cache_folder() -> Path:
    return platformdirs.user_cache_path("statecache")


def cached_file(name: str, write: Callable[[BinaryIO], object]) -> Path | None:
    """The cache's file `name`, made by `write` if absent; None if the cache cannot hold it.

    `name` must include a hash of everything that shapes the contents.
    """
    path = cache_folder() / name
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                write(file)
    except OSError:
        return None
    return path


def cached_bytes(name: str, make: Callable[[], bytes]) -> bytes:
    path = cached_file(name, lambda file: file.write(make()))
    return path.read_bytes() if path else make()


def cached_folder(name: str, fill: Callable[[Path], object]) -> Path | None:
    """As `cached_file`, for a folder of files, which appear together."""
    path = cache_folder() / name
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as draft:
                fill(Path(draft))
                for file in Path(draft).iterdir():
                    sync_to_disk(file)
                Path(draft).rename(path)
    except OSError:  # also when another process has just made it
        return None
    return path


def forget(content_digest: str) -> None:
    """Deletes the files that were made from the content with this digest."""
    for path in cache_folder().glob(f"*/{content_digest}-*"):
        path.unlink(missing_ok=True)


def cached_digest(paths: Sequence[Path], compute: Callable[[], str]) -> str:
    """`compute()`, remembered for as long as none of `paths` changes."""
    name = digest(*((str(path), signature(path.stat())) for path in paths))
    return cached_bytes(f"digests/{name}", lambda: compute().encode()).decode()
