"""Text from stdin. It has no file, so the store keeps one for it, which is a source like any."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from statecache.corpus.readers import Document, kind_of, read_file
from statecache.errors import UsageError
from statecache.files import copy_file, file_digest
from statecache.store.location import PIPED
from statecache.store.store import Store


@contextmanager
def spooled(stream: BinaryIO, name: str | None, text_field: str) -> Iterator[Path]:
    """In a temporary file, so that a slow pipe does not hold the store's lock."""
    if name is not None and ("/" in name or name.startswith(".") or not name or not kind_of(name)):
        raise UsageError(f"--name cannot be {name!r}: give a plain file name, such as notes.md")
    with tempfile.TemporaryDirectory(prefix="statecache-stdin-") as folder:
        with (path := Path(folder, name or "stdin.jsonl")).open("wb") as file:
            shutil.copyfileobj(stream, file)
        if name is None:  # named by its contents, so that it replaces no earlier input
            kind = kind_of(path.name)
            assert kind
            is_rows = isinstance(next(read_file(path, kind, text_field), None), Document)
            stem = f"stdin-{file_digest(path)[:8]}"
            path = path.rename(path.with_name(f"{stem}.{'jsonl' if is_rows else 'txt'}"))
        yield path


def keep(store: Store, spool: Path) -> Path:
    copy_file(spool, path := store.folder / PIPED / spool.name)
    return path
