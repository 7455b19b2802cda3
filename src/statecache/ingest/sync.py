"""Bring the catalog's text up to date with the sources. No model work happens here."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from statecache.corpus.patterns import PathFilter, Rules
from statecache.corpus.readers import SUFFIXES, Kind
from statecache.corpus.walk import Listing, Reason, may_be_file, root_of, walk
from statecache.files import digest
from statecache.ingest.budget import Budget
from statecache.ingest.left_out import LeftOutCounter
from statecache.ingest.load import FileLoader, Target, read_as
from statecache.ingest.sources import SourceTree, unreadable
from statecache.progress import Advance, Reporter
from statecache.store.documents import File
from statecache.store.sources import Folder, Source
from statecache.store.store import Store


class Failure(msgspec.Struct):
    path: str
    root: str
    reason: str
    new: bool  # False if an earlier run has reported it


class Sync:
    def __init__(
        self,
        store: Store,
        loader: FileLoader,
        counter: LeftOutCounter,
        budget: Budget,
        reporter: Reporter,
    ) -> None:
        self._store, self._sources, self._documents = store, store.sources, store.documents
        self._loader, self._counter = loader, counter
        self._budget, self._reporter = budget, reporter
        self.counts = loader.counts
        self.failures: list[Failure] = []
        self.unreachable: list[Path] = []  # sources and folders whose documents were kept

    def run(self) -> None:
        """Once the time is up nothing more is read, but what is gone is still removed."""
        with self._store.transaction(), self._reporter.task("reading", None, "files") as advance:
            tree = SourceTree(self._sources)
            skipped_by_source, merged = tree.partition()
            for source, skipped in skipped_by_source.items():
                self._sync_source(source, tree.rules(source), skipped, advance)
            for source in () if self._budget.ran_out else merged:
                self.counts.removed += self._sources.remove(source)  # the folder around it has all
        self.counts.ignored = self._counter.count_ignored()
        self._counter.report_kinds()

    def _sync_source(
        self, source: Source, rules: Rules, skipped: list[str], advance: Advance
    ) -> None:
        if self._sources.is_piped(source) and self._sources.is_read(source, read_as(rules)):
            self.counts.unchanged += self._sources.count_documents(source)
            return  # a change to our own copy could only be damage

        seen: set[int] = set()
        unlisted: list[str] = []
        passed_over: dict[str, Reason] = {}
        is_absent = True
        is_there = os.path.exists(source.path) and root_of(source.path) == source.root
        for listing in (
            walk(source.path, PathFilter.of(source.path, rules, skipped)) if is_there else ()
        ):
            is_absent &= not (listing.names or listing.error or listing.has_sifted)
            passed_over.update(listing.passed_over)
            if listing.names or listing.error:
                seen.add((folder := self._sources.folder(source, listing.folder)).id)
                if listing.error:
                    unlisted.append(listing.folder)
                    self._fail_to_list(source, folder, listing.folder, listing.error)
                else:
                    self._sync_folder(source, folder, listing, rules, advance)
        self._counter.add(source.root, passed_over)

        # An absent mount looks like an emptied folder, and must not cost a store its states.
        if is_absent and self._sources.count_documents(source):
            self.unreachable.append(source.path)
            return
        for folder, path in self._sources.folders_but(source, seen):
            if not path.startswith(tuple(unlisted)):
                if self._remove_files_but(folder, set()):
                    above = (f"{it}/" for it in (Path(path), *Path(path).parents))
                    self._evict(
                        source, {it: passed_over.pop(it) for it in above if it in passed_over}
                    )
                self._sources.remove_folder(folder)
                self._store.catalog.commit_if_due()

    def _sync_folder(
        self, source: Source, folder: Folder, listing: Listing, rules: Rules, advance: Advance
    ) -> None:
        fingerprint = listing.fingerprint and digest(listing.fingerprint, read_as(rules), SUFFIXES)
        if fingerprint == folder.fingerprint and not self._counter.lists_paths:
            self.counts.unchanged += folder.documents
            if folder.left_out:
                self._counter.counts.update(json.loads(folder.left_out))
            advance(len(listing.names))
            return

        self._sources.save_folder(folder := folder._replace(fingerprint=None, problem=None))
        seen: set[int] = set()
        left_out: dict[str, Reason] = {}
        documents, failed = 0, self.counts.failed
        for path, kind in listing.files():
            if not isinstance(kind, Kind):
                left_out[path] = kind
            elif not may_be_file(source.root / path):
                left_out[path] = "special"
            else:
                seen.add((file := self._documents.file(folder, path)).id)
                is_named = listing.is_named or self._sources.is_named(source.root / path)
                target = Target(source.root, path, kind, rules, is_named)
                count, reason = self._sync_file(source, target, file)
                documents += count
                left_out |= {path: reason} if reason else {}
            self._store.catalog.commit_if_due()
            advance(1)
        emptied = self._remove_files_but(folder, seen)
        self._evict(source, {path: left_out[path] for path in emptied if path in left_out})
        counts = self._counter.add(source.root, left_out)
        # A failure is reported by every run.
        if fingerprint and failed == self.counts.failed and not self._budget.ran_out:
            encoded = json.dumps(counts) if counts else None
            done = folder._replace(fingerprint=fingerprint, documents=documents, left_out=encoded)
            self._sources.save_folder(done)

    def _sync_file(self, source: Source, target: Target, known: File) -> tuple[int, Reason | None]:
        """Returns how many documents it has, and why it is left out, wholly or in part."""
        removed = self.counts.removed
        try:
            file = self._loader.update(target, known)
        except OSError as error:  # perhaps only for now, so its documents stay
            problem = unreadable(error)
            self._fail(source, target.path, problem, new=problem != known.problem)
            self._documents.mark_unread(known.id, problem)
            return 0, None
        count, was_read = self._documents.count_in_file(file.id), file.reading != known.reading
        if file.has_secret and self.counts.removed > removed:
            self._evict(source, {target.path: "secret"})
        is_known = known.problem and (file.signature == known.signature or not was_read)
        if self._budget.ran_out and (is_known or not file.problem):
            return 0, None
        self.counts.unchanged += 0 if was_read or known.bookmark else count
        if file.problem:
            self._fail(source, target.path, file.problem, new=not is_known)
        if file.has_secret:
            return count, "secret"
        if count or file.problem:
            return count, None
        if was_read:
            self._reporter.note(f"skipped {source.root / target.path}: it holds no text")
        return 0, "empty"

    def _remove_files_but(self, folder: Folder, kept: set[int]) -> list[str]:
        """Returns the paths of those that had documents."""
        emptied = []
        for path, file_id in self._documents.files_in(folder).items():
            if file_id not in kept and (count := self._documents.remove_file(file_id)):
                self.counts.removed += count
                emptied.append(path)
        return emptied

    def _evict(self, source: Source, reasons: Mapping[str, Reason]) -> None:
        """Report files that still exist but have left the store, and have their text erased."""
        for path, reason in reasons.items():
            self._counter.report_evicted(source.root, path, reason)
            self._store.set_must_scrub()

    def _fail_to_list(self, source: Source, folder: Folder, path: str, error: OSError) -> None:
        problem = unreadable(error)
        self._fail(source, path or ".", problem, new=problem != folder.problem)
        self._sources.save_folder(folder._replace(fingerprint=None, problem=problem))
        if self._sources.count_documents(source, path):
            self.unreachable.append(source.path / path)

    def _fail(self, source: Source, path: str, reason: str, *, new: bool) -> None:
        self.counts.failed += 1
        self.failures.append(Failure(path, str(source.root), reason, new))
        (self._reporter.warn if new else self._reporter.note)(f"{source.root / path}: {reason}")
