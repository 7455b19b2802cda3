"""`snapshot`: one commit of the store, to copy or to serve while `encode` goes on."""

from pathlib import Path

import msgspec

from statecache.errors import UsageError
from statecache.progress import Reporter
from statecache.session import Session
from statecache.settings import Overrides
from statecache.store.snapshot import write_snapshot
from statecache.store.store import Originals, Store


class Snapshot(msgspec.Struct):
    store: str
    chunks: int
    bytes: int


def snapshot(
    folder: Path, target: Path, overrides: Overrides, reporter: Reporter, *, with_models: bool
) -> Snapshot:
    with Store.reading(folder, reporter.warn) as store:
        if target.resolve().is_relative_to(store.folder):
            raise UsageError(f"{target} is in the store itself: name a folder outside it")
        models = _models(Session(store, overrides)) if with_models else {}
        # The target's catalog is about to be replaced, or else is to be left alone.
        with Store.writing(
            target, reporter.warn, overrides.resolve().wait, migrating=False
        ) as copy:
            write_snapshot(store, copy, models)
            with copy.transaction():
                chunks = copy.counted_chunks().total
            return Snapshot(str(copy.folder), chunks, copy.disk_bytes()[1])


def _models(session: Session) -> Originals:
    from statecache.retrieve.encoders import files_of

    originals = {"model": session.encoder.model.files()}
    if session.embedder:
        originals["embedder"] = files_of(Path(session.embedder.folder), "embedder")
    return originals
