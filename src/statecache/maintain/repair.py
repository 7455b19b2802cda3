"""`check` and `repair`: find damage, and recompute what is damaged from the stored text."""

from contextlib import suppress
from pathlib import Path

import msgspec

from statecache.errors import DamagedStoreError, StatecacheError
from statecache.files import copy_file, file_digest
from statecache.ingest.budget import Budget
from statecache.ingest.compact import merge_shards
from statecache.ingest.encode import embed_and_encode
from statecache.progress import Reporter
from statecache.session import Session
from statecache.settings import PACKAGED_MODELS
from statecache.settings.overrides import Overrides
from statecache.store.catalog import START_AFRESH, DamagedCatalogError
from statecache.store.check import Findings, examine, repair_catalog
from statecache.store.inventory import StoreFile
from statecache.store.location import CATALOG, MODELS, SHARDS, require_store
from statecache.store.store import Store


class Damage(msgspec.Struct):
    path: str  # relative to the store
    reason: str


class Checked(msgspec.Struct):
    ok: bool
    deep: bool
    files: int
    bytes: int
    damage: list[Damage]


class Repaired(msgspec.Struct):
    mended: list[Damage]
    encoded: int  # states
    finished: bool  # False if the time ran out


def check(folder: Path, reporter: Reporter, *, deep: bool) -> Checked:
    with Store.reading(folder, reporter.warn) as store:
        findings = examine(store, reporter, deep=deep)
    damage, sizes = _damage(findings), [file.bytes for file in findings.files]
    return Checked(not damage, deep, len(sizes), sum(sizes), damage)


def repair(
    folder: Path, overrides: Overrides, budget: Budget, reporter: Reporter, wait_s: float = 0
) -> Repaired:
    """It needs the model only if states are lost, and never the sources."""
    try:
        require_store(folder)
        with Store.writing(folder, reporter.warn, wait_s) as store:
            repaired = _repair_damage(store, overrides, reporter)
            work = embed_and_encode(Session(store, overrides), budget, reporter)
    except DamagedCatalogError as error:
        raise DamagedStoreError(
            f"{folder / CATALOG} is beyond repair ({error.reason}): {START_AFRESH}"
        ) from error
    return Repaired(repaired, work.states, not budget.ran_out)


def _repair_damage(store: Store, overrides: Overrides, reporter: Reporter) -> list[Damage]:
    findings, repaired = examine(store, reporter, deep=True), []
    if findings.catalog_faults:
        repaired = _damage(findings)
        with store.transaction():
            if repair_catalog(store.catalog):
                reporter.warn("damaged text was dropped: run `statecache encode` to read it again")
        findings = examine(store, reporter, deep=True)
        if findings.catalog_faults:
            raise DamagedCatalogError(store.catalog.path, findings.catalog_faults[0])

    for file in findings.file_faults:
        if file.path.startswith(MODELS):
            _restore_copy(store, file, overrides)
        elif not file.is_derived:
            raise DamagedStoreError(
                f"{store.folder / file.path} is damaged, and came from stdin: pipe it in again, "
                f"or forget it with `statecache rm {Path(file.path).name}`"
            )
        elif file.path.startswith(SHARDS):  # its intact states are kept
            merge_shards(store, [[Path(file.path).name]], 1, reporter)
        else:
            with store.transaction():
                store.inventory.unlist(file)
                store.set_settled(False)
    return repaired + _damage(findings)


def _restore_copy(store: Store, file: StoreFile, overrides: Overrides) -> None:
    from statecache.model.folder import find_model
    from statecache.retrieve.embedder import find_embedder

    store_config = store.config()
    is_model = file.path.startswith(store_config.model.folder)
    pinned = store_config.model if is_model else store_config.embedder
    assert pinned
    name = file.path.removeprefix(f"{pinned.folder}/")
    with suppress(StatecacheError, KeyError, FileNotFoundError):
        if is_model:
            given = overrides.resolve().model if "model" in overrides else pinned.name
            original = find_model(given).files()[name]
        else:
            original = Path(find_embedder(pinned.name, pinned.digest).folder, name)
        if file_digest(original) == file.checksum:
            return copy_file(original, store.folder / file.path)
    remedy = "or snapshot it anew"
    if is_model and pinned.name in PACKAGED_MODELS:
        rebuild = f"statecache encode --rebuild --model {pinned.name}"
        remedy = f"name the original with --model, or run `{rebuild}`"
    raise DamagedStoreError(
        f"{store.folder / file.path} is damaged, and its original is not at hand: "
        f"restore it from a backup, {remedy}"
    )


def _damage(findings: Findings) -> list[Damage]:
    in_catalog = (Damage(CATALOG, f"is damaged ({fault})") for fault in findings.catalog_faults)
    return [*in_catalog, *(Damage(f.path, fault) for f, fault in findings.file_faults.items())]
