"""`encode`, from top to bottom: sync the text, embed it, calibrate the codec, encode the states.

Each step commits as it goes, so `query` works early and after Ctrl-C. A step imports what it needs
only when it has work, so a run with nothing to do loads neither numpy nor a model.
"""

import math
import os
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from statecache.corpus.patterns import Rules
from statecache.corpus.sandbox import Sandbox
from statecache.corpus.walk import absolute
from statecache.errors import DamagedStoreError, InputError
from statecache.files import FINE_TICK_NS
from statecache.ingest.budget import Budget
from statecache.ingest.compact import (
    drop_unwanted,
    make_room,
    release_free_pages,
    scrub,
    write_indexes,
)
from statecache.ingest.language_hint import suggest_embedder
from statecache.ingest.left_out import LeftOut, LeftOutCounter
from statecache.ingest.load import DocumentCounts, FileLoader
from statecache.ingest.sources import SourceTree, keep_piped, require_text
from statecache.ingest.sync import Failure, Sync
from statecache.progress import Reporter, counted, human_bytes
from statecache.session import Session
from statecache.settings import ENGINE_CHOICES
from statecache.settings.overrides import Overrides
from statecache.store.config import StoreConfig
from statecache.store.location import has_store, require_store
from statecache.store.shards import Pending
from statecache.store.store import Originals, Store

if TYPE_CHECKING:
    from statecache.ingest.workers import Workers

MANY_CHUNKS = 100  # enough to wait for


@dataclass(frozen=True)
class Options:
    """The options of one `encode`. docs/reference.md describes their flags."""

    rules: Rules = field(default_factory=Rules)  # remembered with the sources that are named
    global_rules: Rules = field(default_factory=Rules)  # remembered for them all
    max_state_bytes: int | None = None
    max_time_s: float = math.inf
    wait_s: float = 0.0
    spool: Path | None = None  # what came from stdin
    rebuild: bool = False
    dry_run: bool = False
    stamp: Path | None = None
    workers: "Workers | None" = None  # in place of this process or the cluster

    @classmethod
    def of(cls, overrides: Overrides, **others: Any) -> "Options":
        settings = overrides.resolve()
        flagged, configured = (
            Rules(*map(values.get, Rules.__struct_fields__))
            for values in (overrides.flags, overrides.configured)
        )
        limits = settings.max_state_size, settings.max_time, settings.wait
        return cls(flagged, configured, *limits, **others)


class ChunkCounts(msgspec.Struct):
    total: int
    encoded: int
    reused: int
    pending: int
    capped: int


class Encoded(msgspec.Struct):
    documents: DocumentCounts
    chunks: ChunkCounts
    tokens: int  # that the model read in this run
    seconds: float  # of forward passes, codec and shard writes
    failed: list[Failure]
    finished: bool  # False if the time ran out
    left_out: LeftOut


class Work(NamedTuple):
    states: int = 0
    tokens: int = 0
    seconds: float = 0.0


def encode(
    folder: Path,
    paths: Sequence[Path],
    overrides: Overrides,
    reporter: Reporter,
    options: Options | None = None,
) -> Encoded:
    """Add `paths` to the store's sources, then bring it up to date with all of them."""
    options, sources = options or Options(), [absolute(path) for path in paths]
    budget = Budget(options.max_time_s)
    with ExitStack() as stack:
        sandbox = stack.enter_context(closing(Sandbox()))
        will_read = _check_arguments(folder, sources, overrides, reporter, options, sandbox)
        store = stack.enter_context(_opened(folder, overrides, reporter, options))
        session = Session(store, overrides)
        session.check_and_remember(reporter.warn, will_read=will_read)
        began_ns = _remember(store, sources, reporter, options)

        left_out = LeftOutCounter(reporter, dry_run=options.dry_run)
        loader = FileLoader(session, sandbox, budget, options.max_time_s)
        sync = Sync(store, loader, left_out, budget, reporter)
        sync.run()
        sandbox.close()  # the model can use the memory
        suggest_embedder(store, reporter)

        if options.rebuild:
            from statecache.ingest.calibrate import drop_if_outgrown

            drop_if_outgrown(session)
        work, workers = Work(), options.workers
        if options.dry_run:
            if pending := _plan(session, reporter):
                _announce(store, pending, reporter)
        elif not budget.ran_out:
            if session.settings.ray and not workers:
                from statecache.ingest.cluster import Cluster

                workers = stack.enter_context(closing(Cluster(session.settings, budget, reporter)))
            work = embed_and_encode(session, budget, reporter, workers)

        with store.transaction():
            if not (budget.ran_out or sync.unreachable):
                store.catalog.set_fact("last_run", datetime.now(UTC).isoformat(timespec="seconds"))
            chunks, changed_ns = _count_chunks(store, work), store.catalog.changed_ns()
        if options.stamp and not options.dry_run:
            _stamp(options.stamp, changed_ns, surely=changed_ns != began_ns)

    _, tokens, seconds = work
    result = Encoded(
        sync.counts, chunks, tokens, seconds, sync.failures, not budget.ran_out, left_out.result()
    )
    if sync.unreachable:
        raise InputError(_unreachable_message(sync.unreachable, store.folder), result)
    return result


def embed_and_encode(
    session: Session, budget: Budget, reporter: Reporter, workers: "Workers | None" = None
) -> Work:
    """Compute the missing vectors and states. `repair` ends with this too."""
    store = session.store
    with store.transaction():
        must_scrub = store.must_scrub()
    if must_scrub and not budget.is_spent():
        scrub(store, budget, reporter)
    pending = _plan(session, reporter)
    store.tidy()
    if pending is None:
        return Work()

    pending = make_room(store, pending, budget, reporter)
    with store.transaction():
        vectors = store.vectors.count_missing() if session.config.embedder else 0
        will_calibrate = _awaits_calibration(store)
    if max(vectors, len(pending.text_ids)) >= MANY_CHUNKS:
        reporter.note("`search` and `query` work already, and Ctrl-C keeps what is done")
    if not will_calibrate:
        _announce(store, pending, reporter)

    # Vectors come first, as a query can make a state for itself.
    if vectors and not budget.is_spent():
        from statecache.ingest.workers import embed_chunks

        for _ in embed_chunks(session, workers, vectors, budget, reporter):
            write_indexes(store, budget)
            store.tidy()
    write_indexes(store, budget)

    if will_calibrate and not budget.is_spent():
        pending = _calibrate(session, reporter)
        budget.note_work()
        _announce(store, pending, reporter)

    with store.transaction():
        lacks_prefix = store.shards.lacks_prefix()
    work = Work()
    if (pending.text_ids or lacks_prefix) and not budget.is_spent():
        from statecache.ingest.workers import encode_states

        work = Work(*encode_states(session, workers, pending, budget, reporter))

    with store.transaction():
        release_free_pages(store)
        store.set_settled(not budget.ran_out)
    store.tidy()
    return work


@contextmanager
def _opened(
    folder: Path, overrides: Overrides, reporter: Reporter, options: Options
) -> Iterator[Store]:
    """A new store's models are found first, so that a failed download leaves no folder."""
    new = None if has_store(folder) else _choose_config(None, overrides, options)
    with (
        Store.dry_run(folder, reporter.warn)
        if options.dry_run
        else Store.writing(folder, reporter.warn, options.wait_s)
    ) as store:
        if not store.catalog.format:
            store.create(*(new or _choose_config(None, overrides, options)))
        elif options.rebuild:
            store.rebuild(*_choose_config(store, overrides, options))
            if "precision" in overrides:
                store.drop_old_states()
        yield store


def _choose_config(
    store: Store | None, overrides: Overrides, options: Options
) -> tuple[StoreConfig, Originals]:
    from statecache.ingest.store_config import new_config, rebuilt_config

    config, originals = rebuilt_config(store, overrides) if store else new_config(overrides)
    return config, {} if options.dry_run else originals


def _remember(store: Store, paths: Sequence[Path], reporter: Reporter, options: Options) -> int:
    """Note the sources and the size limit. Returns when the contents last changed."""
    with store.transaction():
        named = [*paths, keep_piped(store, options.spool)] if options.spool else paths
        store.sources.set_global_rules(options.global_rules.over(store.sources.global_rules()))
        if options.max_state_bytes is not None:
            store.set_state_limit(options.max_state_bytes)
        for path in SourceTree(store.sources).remember(named, options.rules):
            verb = "would add" if options.dry_run else "adding"
            reporter.note(f"{verb} {path} to the store {store.folder}")
        return store.catalog.changed_ns()


def _plan(session: Session, reporter: Reporter) -> Pending | None:
    """Decide from the catalog which states are wanted. None if there is nothing to do.

    A calibration that needs no probes is made here, so that their size is known from the start.
    """
    store = session.store
    with store.transaction():
        for file in store.inventory.listed():
            if fault := file.fault(store.folder, deep=False):
                if not file.is_derived:
                    raise DamagedStoreError(
                        f"{store.folder / file.path} {fault}: run `statecache repair`"
                    )
                reporter.warn(f"{store.folder / file.path} {fault}, so it is made again")
                store.inventory.unlist(file)
                store.set_settled(False)
        if store.is_settled():
            return None
        if store.catalog.fact("has_old_keys"):
            store.documents.rekey(session.encoder.measure)
            store.catalog.set_fact("has_old_keys", False)
        drop_unwanted(store)
        pending = store.needs.pending()
        if not _awaits_calibration(store):
            return pending
    from statecache.ingest.calibrate import can_probe

    return pending if can_probe(session) else _calibrate(session, reporter)


def _awaits_calibration(store: Store) -> bool:
    return store.is_uncalibrated() and store.shards.count_keys() > 0


def _calibrate(session: Session, reporter: Reporter) -> Pending:
    from statecache.ingest.calibrate import calibrate

    calibrate(session, reporter)
    with session.store.transaction():
        drop_unwanted(session.store)  # the limit has room for more of the smaller states
        return session.store.needs.pending()


def _announce(store: Store, pending: Pending, reporter: Reporter) -> None:
    with store.transaction():
        capped, limit = store.needs.counts().capped, store.state_limit()
        size = human_bytes(pending.bytes(store.state_size()))
        bound, calibrated = "at most " * store.is_uncalibrated(), store.calibrations.current()
        could_shrink = calibrated and not calibrated.digest and store.calibrations.could_improve()
    if capped and limit:
        reporter.note(
            f"the limit of {human_bytes(limit)} leaves {bound}{counted(capped, 'older chunk')} "
            "without a state: a query reads those as text, unless you raise --max-state-size"
        )
    if count := len(pending.text_ids):
        reporter.note(f"the states of {counted(count, 'chunk')} will take {bound}{size}")
        if could_shrink:
            reporter.note("there is now enough text to calibrate on: --rebuild shrinks the states")


def _count_chunks(store: Store, work: Work) -> ChunkCounts:
    total, pending, capped = store.counted_chunks()
    return ChunkCounts(total, work.states, total - pending - capped - work.states, pending, capped)


def _stamp(path: Path, changed_ns: int, *, surely: bool) -> None:
    """Comparing with the store's change time also covers `rm`, and a run that was killed."""
    if surely or not path.exists() or path.stat().st_mtime_ns < changed_ns:
        time.sleep(FINE_TICK_NS / 1e9)  # file times lag the clock by up to a tick
        path.touch()


def _unreachable_message(paths: Sequence[Path], store: Path) -> str:
    def how_absent(path: Path) -> str:
        if not os.path.exists(path):
            return f"{path} is missing"
        return f"{path} {'is empty' if os.access(path, os.R_OK | os.X_OK) else 'cannot be listed'}"

    return (
        f"{', '.join(map(how_absent, paths))}. The documents were kept: bring it back, or forget "
        f"it with `statecache rm {shlex.join(map(str, paths))} --store {shlex.quote(str(store))}`"
    )


def _check_arguments(
    folder: Path,
    sources: Sequence[Path],
    overrides: Overrides,
    reporter: Reporter,
    options: Options,
    sandbox: Sandbox,
) -> bool:
    """Call it before the store is changed. Returns whether there is a new source to read."""
    options.rules.within(options.global_rules).check()
    if options.stamp and not options.stamp.parent.is_dir():
        raise InputError(f"the folder of --stamp {options.stamp} does not exist: make it")
    if address := overrides.resolve().ray:
        from statecache.ingest.cluster import check_address

        check_address(address)
    else:
        overrides.forbid("workers", because="without --ray")
    is_new = not has_store(folder)
    if is_new or options.rebuild or any(name in overrides for name in ENGINE_CHOICES):
        from statecache.engine.plan import plan_engine

        plan_engine(overrides.resolve())
    named = [*sources, *filter(None, [options.spool])]
    if not named:
        require_store(folder)
        return False
    known: set[Path] = set()
    remembered = Rules()
    if not is_new:
        with Store.reading(folder, reporter.warn) as store, store.transaction():
            known = {source.path for source in store.sources.all()}
            remembered = SourceTree(store.sources).inherited_rules(named[0])
    if has_new := not known.issuperset(named):
        require_text(named, options.rules.within(options.global_rules.over(remembered)), sandbox)
    return has_new
