"""A store's sources: which paths they are, which one a file belongs to, and text from stdin."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from statecache.corpus.contents import Contents, Document, Problem
from statecache.corpus.patterns import PathFilter, Rules
from statecache.corpus.readers import KINDS_READ, Kind, kind_of, read_file
from statecache.corpus.sandbox import GaveUp, Job, ReaderFailed, Sandbox
from statecache.corpus.secrets import holds_secret
from statecache.corpus.walk import may_be_file, reaches, root_of, walk
from statecache.errors import InputError, UsageError
from statecache.files import file_digest
from statecache.settings import DEFAULT_TEXT_FIELD, Settings
from statecache.store.location import PIPED
from statecache.store.sources import Source, Sources
from statecache.store.store import Store

ARCHIVES = (".7z", ".bz2", ".gz", ".tar", ".tgz", ".xz", ".zip", ".zst")
SEARCH_TIMEOUT_S = 3.0  # to look for some text; after that, the run goes ahead


class SourceTree:
    """A store's sources, and how they nest. Use it inside a transaction."""

    def __init__(self, sources: Sources) -> None:
        self._sources, self._global_rules = sources, sources.global_rules()
        self._by_path = {source.path: source for source in sources.all()}

    def remember(self, paths: Sequence[Path], given: Rules) -> list[Path]:
        """Remember `paths` with the `given` rules; with no paths, these go to every source.

        Returns the sources that are new.
        """
        added = []
        for path in sorted(set(paths or self._by_path)):  # a folder sorts before its contents
            for outer in self._above(path) if paths else ():
                self._sources.recall(outer, str(path.relative_to(outer.path)))
            if paths and os.path.isfile(path) and not self._sources.lies_in_store(path):
                self._sources.name(path)
            if known := self._by_path.get(path):
                if (rules := given.added_to(known.rules)) != known.rules:
                    self._sources.set_rules(known, rules)
                    self._by_path[path] = known._replace(rules=rules)
            elif given.is_set() or not self._is_reached(path):
                self._add(path, given)
                added.append(path)
        return added

    def inherited_rules(self, path: Path) -> Rules:
        """The text field and the encoding that a new source there would have."""
        outer = next(self._above(path), None)
        rules = self.rules(outer) if outer else self._global_rules
        return Rules(text_field=rules.text_field, encoding=rules.encoding)

    def partition(self) -> tuple[dict[Source, list[str]], list[Source]]:
        """The sources to read, each with the paths to skip; and those that others take over."""
        skipped = {source: self._sources.forgotten(source) for source in self._by_path.values()}
        merged = [
            source
            for source, forgotten in skipped.items()
            if not (forgotten or source.rules.is_set())
            and self._is_reached(source.path)
            # One that lists nothing may be an absent mount.
            and any(listing.names for listing in walk(source.path, PathFilter()))
        ]
        for source in merged:
            del skipped[source]
        for source in skipped:
            for outer in filter(skipped.__contains__, self._above(source.path)):
                skipped[outer].append(str(source.path.relative_to(outer.path)))
        return skipped, merged

    def filters(self) -> dict[Source, PathFilter]:
        """Of the sources to read."""
        skipped, _ = self.partition()
        return {it: PathFilter.of(it.path, self.rules(it), skipped[it]) for it in skipped}

    def rules(self, source: Source) -> Rules:
        return source.rules.within(self._global_rules)

    def _add(self, path: Path, given: Rules) -> None:
        """A new source inherits the exclusions of the source around it."""
        inherited, forgotten = Rules(), []
        if outer := next(self._above(path), None):
            inside = str(path.relative_to(outer.path))
            if self._is_reached(path):
                inherited = outer.rules.below(inside)
            below = (it for it in self._sources.forgotten(outer) if it.startswith(f"{inside}/"))
            forgotten = [it.removeprefix(f"{inside}/") for it in below]
        self._by_path[path] = self._sources.add(path, root_of(path), given.added_to(inherited))
        for each in forgotten:
            self._sources.forget(self._by_path[path], each)

    def _above(self, path: Path) -> Iterator[Source]:
        """The nearest first."""
        return filter(None, map(self._by_path.get, path.parents))

    def _is_reached(self, path: Path) -> bool:
        outer = next(self._above(path), None)
        # A mount stays a source of its own, or its absence would look like a deletion.
        if not outer or not os.path.exists(path) or os.path.ismount(path):
            return False
        path_filter = PathFilter.of(outer.path, self.rules(outer), self._sources.forgotten(outer))
        return reaches(outer.path, path_filter, path)


def count_new_files(filters: Mapping[Source, PathFilter], known: Container[str]) -> int:
    """Those that `encode` would try to read, and whose whole path is not `known`."""
    count = 0
    for source, path_filter in filters.items():
        for listing in walk(source.path, path_filter) if os.path.exists(source.path) else ():
            folder = os.path.join(source.root, listing.folder)  # noqa: PTH118
            unknown = listing._replace(
                names=[it for it in listing.names if folder + it not in known]
            )
            readable = (path for path, kind in unknown.files() if isinstance(kind, Kind))
            count += sum(may_be_file(source.root / path) for path in readable)
    return count


def require_text(paths: Sequence[Path], rules: Rules, sandbox: Sandbox) -> None:
    """Refuse paths that are missing, or hold nothing to read, before the store is touched."""
    for path in paths:
        if not path.exists():
            is_url = not {"http:", "https:"}.isdisjoint(path.parts)
            remedy = "download the page first" if is_url else "check the path"
            raise InputError(f"{path} does not exist: {remedy}")
    first_problem, deadline = None, time.monotonic() + SEARCH_TIMEOUT_S

    def read(job: Job) -> Contents:
        return sandbox.read(job, lambda _: time.monotonic() > deadline)

    with suppress(GaveUp):
        for item in (item for source in paths for item in _contents(source, rules, read)):
            if isinstance(item, Document):
                return
            first_problem = first_problem or item.reason
        where = paths[0] if len(paths) == 1 else "any of the paths"
        remedy = f"give it some {KINDS_READ} that is not hidden, secret, excluded or ignored by git"
        if all(os.path.isfile(path) and not kind_of(str(path)) for path in paths):
            remedy = f"the suffix {paths[0].suffix} is not one that is read; for text, use .txt"
            if paths[0].suffix.lower() in ARCHIVES:
                remedy = "only text and PDF files are read gzipped; unpack it first"
        raise InputError(f"nothing to read in {where}: {first_problem or remedy}")


def contents_of(source: Path, rules: Rules, *, prose_only: bool = False) -> Contents:
    """What `encode` would read there. Each problem names its file."""

    def read(job: Job) -> Contents:
        return iter(()) if prose_only and job.kind.markup == "code" else sandbox.read(job)

    with closing(Sandbox()) as sandbox:
        yield from _contents(source, rules, read)


def _contents(source: Path, rules: Rules, read: Callable[[Job], Contents]) -> Contents:
    root, text_field = root_of(source), rules.text_field or DEFAULT_TEXT_FIELD
    for listing in walk(source, PathFilter.of(source, rules)):
        if listing.error:
            yield Problem(f"{root / listing.folder}: {unreadable(listing.error)}")
        for name, kind in listing.files():
            try:
                if isinstance(kind, Kind) and (root / name).is_file():
                    for item in read(Job(root / name, kind, text_field, rules.encoding)):
                        if isinstance(item, Problem):
                            yield Problem(f"{name}: {item.reason}")
                        elif listing.is_named or not holds_secret(name, item):
                            yield item
            except ReaderFailed as error:
                yield Problem(f"{name}: {error}")
            except OSError as error:
                yield Problem(f"{name}: {unreadable(error)}")


def unreadable(error: OSError) -> str:
    return f"it cannot be read ({error.strerror}); check its permissions"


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


def keep_piped(store: Store, spool: Path) -> Path:
    """Call it in the transaction that adds the source. It replaces one of the same name."""
    [copy] = store.inventory.copy_in({spool.name: spool}, PIPED)
    path = store.folder / copy.path
    for source in filter(store.sources.is_piped, store.sources.all()):
        if source.path.name == spool.name and source.path != path:
            store.sources.remove(source)
    store.inventory.list_copies([copy])
    return path
