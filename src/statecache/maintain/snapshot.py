"""`snapshot`: one commit of the store, to copy or to serve while `encode` goes on."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from statecache.errors import DamagedStoreError, InputError, UsageError
from statecache.files import copy_file, make_folder, sync_to_disk
from statecache.progress import SILENT, Reporter
from statecache.session import Session
from statecache.settings.overrides import Overrides
from statecache.store.catalog import Catalog
from statecache.store.inventory import StoreFile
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
            _write(store, copy, models)
            with copy.transaction():
                chunks = copy.counted_chunks().total
            return Snapshot(str(copy.folder), chunks, copy.disk_bytes()[1])


def _models(session: Session) -> Originals:
    from statecache.retrieve.encoders import files_of

    originals = {"model": session.encoder.model.files()}
    if session.embedder:
        originals["embedder"] = files_of(Path(session.embedder.folder), "embedder")
    return originals


def _write(store: Store, target: Store, models: Originals) -> None:
    """An earlier snapshot in `target` is replaced in one commit, so its readers may go on."""
    if not target.catalog.format:
        with target.catalog.creating():  # from here on it is a valid store, if an empty one
            target.set_config(store.config())
            target.set_state_limit(0)
            target.catalog.set_fact("snapshot_of", 0)
    with target.transaction():
        if target.catalog.fact("snapshot_of") != target.catalog.changed_ns():
            raise InputError(f"{target.folder} is a store with work of its own: name a new folder")

    # Copying to another disk may take hours, so most of it is done without holding up the writer.
    with store.transaction():
        files = store.inventory.listed()
    for file in files:
        with suppress(FileNotFoundError):
            _share(file, store.folder, target.folder)
    config, copies = target.copy_in(store.config(), models)

    with Catalog.private(target.catalog.path) as catalog:
        with store.transaction():
            catalog.copy_from(store.catalog)
            for file in store.inventory.listed():
                if fault := file.fault(store.folder, deep=False):
                    raise DamagedStoreError(
                        f"{store.folder / file.path} {fault}: run `statecache repair` first"
                    )
                _share(file, store.folder, target.folder)
        with catalog.transaction():
            Store(catalog, SILENT.warn).set_config(config, copies)
            catalog.set_fact("snapshot_of", catalog.changed_ns())
        target.catalog.copy_from(catalog)
    target.tidy()


def _share(file: StoreFile, store: Path, target: Path) -> None:
    """A listed file never changes, so a hard link is as good as a copy."""
    original, path = store / file.path, target / file.path
    if not file.fault(target, deep=False):
        return
    make_folder(path.parent)
    try:
        os.link(original, path)
    except OSError:  # another disk, or one without links
        copy_file(original, path)
    sync_to_disk(path.parent)
