"""Text from stdin. It has no file, so the store keeps one for it, which is a source like any."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from statecache.config import Settings
from statecache.corpus.contents import Document
from statecache.corpus.readers import kind_of, read_file
from statecache.errors import UsageError
from statecache.files import file_digest
from statecache.store.location import PIPED
from statecache.store.store import Store


@contextmanager
def spooled(stream: BinaryIO, name: str | None, settings: Settings) -> Iterator[Path]:
    """In a temporary file, so that a slow pipe does not hold the store's lock."""
    if name is not None and not (
        re.fullmatch(r"[^./][^/]*", name) and name.isprintable() and kind_of(name)
    ):
        raise UsageError(f"--name cannot be {name!r}: give a plain file name, such as notes.md")
    with tempfile.TemporaryDirectory(prefix="statecache-stdin-") as folder:
        with (path := Path(folder, name or "stdin.jsonl")).open("wb") as file:
            shutil.copyfileobj(stream, file)
        if name is None:  # named by its contents, so that it replaces no earlier input
            kind = kind_of(path.name)
            assert kind
            rows = read_file(path, kind, settings.text_field, encoding=settings.encoding or None)
            is_rows = isinstance(next(rows, None), Document)
            stem = f"stdin-{file_digest(path)[:8]}"
            path = path.rename(path.with_name(f"{stem}.{'jsonl' if is_rows else 'txt'}"))
        yield path


def keep(store: Store, spool: Path) -> Path:
    """Call it in the transaction that adds the source. It replaces one of the same name."""
    [copy] = store.inventory.copy_in({spool.name: spool}, PIPED)
    path = store.folder / copy.path
    for source in filter(store.sources.is_piped, store.sources.all()):
        if source.path.name == spool.name and source.path != path:
            store.sources.remove(source)
    store.inventory.list_copies([copy])
    return path
