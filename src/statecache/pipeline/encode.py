"""`encode`: text first, then vectors, then states, so that `query` works early and after Ctrl-C."""

import math
import os
import shlex
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from statecache.config import Choices
from statecache.corpus.patterns import Rules
from statecache.corpus.sandbox import Sandbox
from statecache.corpus.walk import absolute
from statecache.errors import InputError
from statecache.files import FINE_TICK_NS
from statecache.pipeline import piped
from statecache.pipeline.budget import Budget
from statecache.pipeline.intake import DocumentCounts, Intake
from statecache.pipeline.left_out import LeftOut, Tally
from statecache.pipeline.scope import Scope, require_text
from statecache.pipeline.setup import Setup
from statecache.pipeline.sync import Failure, Sync
from statecache.pipeline.upkeep import Work, announce, catch_up, plan
from statecache.progress import Reporter
from statecache.store.location import has_store, require_store
from statecache.store.makeup import Makeup
from statecache.store.store import Originals, Store

if TYPE_CHECKING:
    from statecache.pipeline.workers import Workers


@dataclass(frozen=True)
class Options:
    """How one `encode` goes. docs/settings.md has the flags that these stand for."""

    rules: Rules = field(default_factory=Rules)  # remembered with the sources that are named
    standing_rules: Rules = field(default_factory=Rules)  # remembered for them all
    max_state_bytes: int | None = None
    max_time_s: float = math.inf
    wait_s: float = 0.0
    spool: Path | None = None  # what came from stdin
    rebuild: bool = False
    dry_run: bool = False
    stamp: Path | None = None
    workers: "Workers | None" = None  # in place of this process or the cluster

    @classmethod
    def of(cls, choices: Choices, **others: Any) -> "Options":
        settings = choices.resolve()
        flagged, standing = (
            Rules(*map(values.get, Rules.__struct_fields__))
            for values in (choices.flags, choices.standing)
        )
        limits = settings.max_state_size, settings.max_time, settings.wait
        return cls(flagged, standing, *limits, **others)


class ChunkCounts(msgspec.Struct):
    total: int
    encoded: int
    reused: int
    pending: int
    capped: int


class Encoded(msgspec.Struct):
    documents: DocumentCounts
    chunks: ChunkCounts
    tokens: int
    seconds: float  # of forward passes, codec and shard writes
    failed: list[Failure]
    finished: bool  # False if the time ran out
    left_out: LeftOut


def encode(
    folder: Path,
    paths: Sequence[Path],
    choices: Choices,
    reporter: Reporter,
    options: Options | None = None,
) -> Encoded:
    """Add `paths` to the store's sources, then bring it up to date with all of them."""
    options, sources = options or Options(), [absolute(path) for path in paths]
    with closing(Sandbox()) as sandbox:
        return _encode(folder, sources, choices, reporter, options, sandbox)


def _encode(
    folder: Path,
    sources: Sequence[Path],
    choices: Choices,
    reporter: Reporter,
    options: Options,
    sandbox: Sandbox,
) -> Encoded:
    budget = Budget(options.max_time_s)
    will_read = _refuse_early(folder, sources, choices, reporter, options, sandbox)
    new = None if has_store(folder) else _choose_makeup(None, choices, options)

    warn = reporter.warn
    opened = (
        Store.rehearsing(folder, warn)
        if options.dry_run
        else Store.writing(folder, warn, options.wait_s)
    )
    with opened as store:
        if not store.catalog.format:
            store.create(*(new or _choose_makeup(None, choices, options)))
        elif options.rebuild:
            store.rebuild(*_choose_makeup(store, choices, options))
        setup = Setup(store, choices)
        setup.check_and_remember(reporter.warn, will_read=will_read)
        began_ns = _remember(store, sources, reporter, options)

        intake = Intake(setup, sandbox, budget, options.max_time_s)
        tally = Tally(reporter, dry_run=options.dry_run)
        sync = Sync(store, intake, tally, budget, reporter)
        sync.run()
        sandbox.close()  # the model can use the memory
        if options.rebuild:
            from statecache.pipeline.calibrate import drop_if_outgrown

            drop_if_outgrown(setup)
        work = Work()
        if options.dry_run:
            if pending := plan(setup, reporter):
                announce(store, pending, reporter)
        elif not budget.ran_out:
            work = _catch_up(setup, budget, reporter, options)
        with store.transaction():
            if not (budget.ran_out or sync.out_of_reach):
                store.catalog.set_fact("last_run", datetime.now(UTC).isoformat(timespec="seconds"))
            chunks, changed_ns = _count_chunks(store, work), store.catalog.changed_ns()
        if options.stamp and not options.dry_run:
            _stamp(options.stamp, changed_ns, surely=changed_ns != began_ns)

    result = Encoded(
        sync.counts, chunks, *work[1:], sync.failures, not budget.ran_out, tally.result()
    )
    if sync.out_of_reach:
        paths_named = shlex.join(map(str, sync.out_of_reach))
        raise InputError(
            f"{', '.join(map(_how_absent, sync.out_of_reach))}. The documents were kept: bring "
            f"it back, or forget it with `statecache rm {paths_named} "
            f"--store {shlex.quote(str(store.folder))}`",
            result,
        )
    return result


def _how_absent(path: Path) -> str:
    if not os.path.exists(path):
        return f"{path} is missing"
    return f"{path} {'is empty' if os.access(path, os.R_OK | os.X_OK) else 'cannot be listed'}"


def _catch_up(setup: Setup, budget: Budget, reporter: Reporter, options: Options) -> Work:
    if options.workers or not setup.chosen.ray:
        return catch_up(setup, budget, reporter, options.workers)
    from statecache.pipeline.cluster.workers import Cluster

    with closing(Cluster(setup.chosen, budget, reporter)) as cluster:
        return catch_up(setup, budget, reporter, cluster)


def _refuse_early(
    folder: Path,
    sources: Sequence[Path],
    choices: Choices,
    reporter: Reporter,
    options: Options,
    sandbox: Sandbox,
) -> bool:
    """Before the store is made or changed. Returns whether there is a new source to read."""
    options.rules.within(options.standing_rules).check()
    if options.stamp and not options.stamp.parent.is_dir():
        raise InputError(f"the folder of --stamp {options.stamp} does not exist: make it")
    if address := choices.resolve().ray:
        from statecache.pipeline.cluster.connection import check_address

        check_address(address)
    else:
        choices.forbid("workers", because="without --ray")
    is_new = not has_store(folder)
    if (
        is_new
        or options.rebuild
        or any(name in choices for name in ("backend", "device", "precision"))
    ):
        from statecache.engine.plan import plan_engine

        plan_engine(choices.resolve())
    named = [*sources, *filter(None, [options.spool])]
    if not named:
        require_store(folder)
        return False
    known: set[Path] = set()
    remembered = Rules()
    if not is_new:
        with Store.reading(folder, reporter.warn) as store, store.transaction():
            known = {source.path for source in store.sources.all()}
            remembered = Scope(store.sources).reading_at(named[0])
    if has_new := not known.issuperset(named):
        require_text(named, options.rules.within(options.standing_rules.over(remembered)), sandbox)
    return has_new


def _choose_makeup(
    store: Store | None, choices: Choices, options: Options
) -> tuple[Makeup, Originals]:
    from statecache.pipeline.makeup import new_makeup, rebuilt_makeup

    makeup, originals = rebuilt_makeup(store, choices) if store else new_makeup(choices)
    return makeup, {} if options.dry_run else originals


def _remember(store: Store, paths: Sequence[Path], reporter: Reporter, options: Options) -> int:
    """Note the sources and the size limit. Returns when the contents last changed."""
    with store.transaction():
        named = [*paths, piped.keep(store, options.spool)] if options.spool else paths
        store.sources.set_standing_rules(
            options.standing_rules.over(store.sources.standing_rules())
        )
        if options.max_state_bytes is not None:
            store.set_state_limit(options.max_state_bytes)
        for path in Scope(store.sources).name(named, options.rules):
            verb = "would add" if options.dry_run else "adding"
            reporter.note(f"{verb} {path} to the store {store.folder}")
        return store.catalog.changed_ns()


def _count_chunks(store: Store, work: Work) -> ChunkCounts:
    total, pending, capped = store.counted_chunks()
    return ChunkCounts(total, work.states, total - pending - capped - work.states, pending, capped)


def _stamp(path: Path, changed_ns: int, *, surely: bool) -> None:
    """Going by the store's own record also covers `rm`, and a run that was killed before this."""
    if surely or not path.exists() or path.stat().st_mtime_ns < changed_ns:
        time.sleep(FINE_TICK_NS / 1e9)  # file times lag the clock by up to a tick
        path.touch()
