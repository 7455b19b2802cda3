"""`snapshot`: one commit of the store, to copy or to serve while `encode` goes on."""

from pathlib import Path

import msgspec

from statecache.config import Choices
from statecache.errors import UsageError
from statecache.pipeline.setup import Setup
from statecache.progress import Reporter
from statecache.store.snapshot import write_snapshot
from statecache.store.store import Originals, Store


class Snapshot(msgspec.Struct):
    store: str
    chunks: int
    bytes: int


def snapshot(
    folder: Path, target: Path, choices: Choices, reporter: Reporter, *, with_models: bool
) -> Snapshot:
    with Store.reading(folder, reporter.warn) as store:
        if target.resolve().is_relative_to(store.folder):
            raise UsageError(f"{target} is in the store itself: name a folder outside it")
        models = _models(Setup(store, choices)) if with_models else {}
        # The target's catalog is about to be replaced, or else is to be left alone.
        with Store.writing(target, reporter.warn, choices.resolve().wait, migrating=False) as copy:
            write_snapshot(store, copy, models)
            with copy.transaction():
                chunks = copy.counted_chunks().total
            return Snapshot(str(copy.folder), chunks, copy.disk_bytes()[1])


def _models(setup: Setup) -> Originals:
    from statecache.retrieve.encoders import files_of

    originals = {"model": setup.reader.model.files()}
    if setup.embedder:
        originals["embedder"] = files_of(Path(setup.embedder.folder), "embedder")
    return originals
