"""The options of one `encode`, and what is refused before the store is touched."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from statecache.corpus.patterns import Rules
from statecache.corpus.sandbox import Sandbox
from statecache.errors import InputError
from statecache.ingest.sources import Scope, require_text
from statecache.progress import Reporter
from statecache.settings import ENGINE_CHOICES, Overrides
from statecache.store.location import has_store, require_store
from statecache.store.store import Store

if TYPE_CHECKING:
    from statecache.ingest.workers import Workers


@dataclass(frozen=True)
class Options:
    """How one `encode` goes. docs/reference.md has the flags that these stand for."""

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
    def of(cls, overrides: Overrides, **others: Any) -> "Options":
        settings = overrides.resolve()
        flagged, standing = (
            Rules(*map(values.get, Rules.__struct_fields__))
            for values in (overrides.flags, overrides.standing)
        )
        limits = settings.max_state_size, settings.max_time, settings.wait
        return cls(flagged, standing, *limits, **others)


def refuse_early(
    folder: Path,
    sources: Sequence[Path],
    overrides: Overrides,
    reporter: Reporter,
    options: Options,
    sandbox: Sandbox,
) -> bool:
    """Before the store is made or changed. Returns whether there is a new source to read."""
    options.rules.within(options.standing_rules).check()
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
            remembered = Scope(store.sources).reading_at(named[0])
    if has_new := not known.issuperset(named):
        require_text(named, options.rules.within(options.standing_rules.over(remembered)), sandbox)
    return has_new
