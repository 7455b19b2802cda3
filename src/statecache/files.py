"""Writing a file so that a crash cannot tear it, and telling whether one has changed."""

import fcntl
import hashlib
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import xxhash

from statecache.errors import UsageError

FINE_TICK_NS, COARSE_TICK_NS = 10_000_000, 2_000_000_000  # Linux's own; FAT's


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that appears at `path` whole and on disk, or not at all."""
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            _fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync_to_disk(path.parent)


def write_file(path: Path, content: bytes | memoryview) -> None:
    with atomic_write(path) as file:
        file.write(content)


def copy_file(original: Path, path: Path) -> None:
    make_folder(path.parent)
    with original.open("rb") as source, atomic_write(path) as copy:
        shutil.copyfileobj(source, copy)


def make_folder(path: Path) -> None:
    """With its parents, and so that it survives a power cut."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync_to_disk(path.parent)


def sync_to_disk(path: Path) -> None:
    """Make a file's contents, or a folder's names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _fsync(descriptor)
    finally:
        os.close(descriptor)


def _fsync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # where fsync leaves the data in the drive's own cache
        with suppress(OSError):  # not every file system can do more
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def signature(stat: os.stat_result) -> str:
    """Equal signatures mean an unchanged file; ctime catches an edit that restores mtime."""
    return f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}:{stat.st_ino}"


def wait_for_clock_tick(stat: os.stat_result) -> None:
    """Wait until the file system's clock ticks, or an edit now could keep the same signature."""
    tick_ns = COARSE_TICK_NS if stat.st_ctime_ns % FINE_TICK_NS == 0 else FINE_TICK_NS
    if 0 <= (age_ns := time.time_ns() - stat.st_ctime_ns) < tick_ns:
        time.sleep((tick_ns - age_ns) / 1e9)


def folder_signature(folder: Path) -> str:
    """A signature of all the files in a model's or an embedder's folder."""
    paths = sorted(
        path for pattern in ("*", "onnx/*", "[0-9]_*/*") for path in folder.glob(pattern)
    )
    files = (path for path in paths if os.path.isfile(path))
    return digest(*((str(path), signature(path.stat())) for path in files))


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def bytes_digest(data: bytes | memoryview) -> str:
    """Equal to the `file_digest` of a file that holds them."""
    return xxhash.xxh3_128_hexdigest(data)


def digest(*parts: object) -> str:
    """A 128-bit name for a few strings, numbers or tuples of them."""
    return bytes_digest(ascii(parts).encode())


def as_paths(names: Iterable[str | os.PathLike[str]] | None) -> list[Path]:
    if "" in (names := [*(names or ())]):  # an unset shell variable, which Path would take for "."
        raise UsageError("a path is empty: name a file or a folder")
    return [Path(name) for name in names]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_files(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Write each file atomically, in order."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        write_file(folder / name, content)
