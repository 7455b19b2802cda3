"""Bring the catalog's text up to date with the sources. No model work happens here."""

import os
from collections import Counter
from pathlib import Path

import msgspec

from statecache.config import DEFAULT_TEXT_FIELD
from statecache.corpus.patterns import Rules, Sieve
from statecache.corpus.readers import SUFFIXES, kind_of
from statecache.corpus.walk import Listing, may_be_file, root_of, walk
from statecache.files import digest
from statecache.pipeline.budget import Budget
from statecache.pipeline.intake import DocumentCounts, Intake, Target
from statecache.pipeline.scope import Scope, unreadable
from statecache.pipeline.setup import Setup
from statecache.progress import Advance, Reporter
from statecache.store.documents import File
from statecache.store.sources import Folder, Source

SUFFIXES_NAMED = 5


class Failure(msgspec.Struct):
    path: str
    root: str
    reason: str
    new: bool  # False if an earlier run has reported it


class Sync:
    def __init__(self, setup: Setup, budget: Budget, reporter: Reporter) -> None:
        self._store, self._budget, self._reporter = setup.store, budget, reporter
        self._sources, self._documents = setup.store.sources, setup.store.documents
        self.counts = DocumentCounts()
        self.failures: list[Failure] = []
        self.out_of_reach: list[Path] = []  # sources and folders whose documents were kept
        self._unread_suffixes = Counter[str]()  # in the folders that have changed
        self._intake = Intake(setup, budget, self.counts)

    def run(self) -> None:
        """Once the time is up nothing more is read, but what is gone is still removed."""
        with self._store.transaction(), self._reporter.task("reading", None, "files") as advance:
            scope = Scope(self._sources)
            skipped_by_source, merged = scope.divide()
            for source, skipped in skipped_by_source.items():
                self._sync_source(source, scope.rules(source), skipped, advance)
            for source in () if self._budget.ran_out else merged:
                self.counts.removed += self._sources.remove(source)  # the folder around it has all
        if commonest := self._unread_suffixes.most_common(SUFFIXES_NAMED):
            named = ", ".join(f"{count:,} {suffix}" for suffix, count in commonest)
            rest = " and others" * (len(self._unread_suffixes) > SUFFIXES_NAMED)
            self._reporter.note(f"skipped kinds of file that are not read: {named}{rest}")

    def _sync_source(
        self, source: Source, rules: Rules, skipped: list[str], advance: Advance
    ) -> None:
        text_field = rules.text_field or DEFAULT_TEXT_FIELD
        self._sources.read_with(source, text_field)
        if self._sources.is_piped(source) and self._sources.is_read(source):
            self.counts.unchanged += self._sources.count_documents(source)
            return  # a change to our own copy could only be damage

        met: set[int] = set()
        unlisted: list[str] = []
        is_absent = True
        is_there = os.path.exists(source.path) and root_of(source.path) == source.root
        for listing in walk(source.path, Sieve.of(source.path, rules, skipped)) if is_there else ():
            is_absent &= not (listing.names or listing.error or listing.has_sifted)
            if listing.names or listing.error:
                met.add((folder := self._sources.folder(source, listing.folder)).id)
                if listing.error:
                    unlisted.append(listing.folder)
                    self._fail_to_list(source, folder, listing.folder, listing.error)
                else:
                    self._sync_folder(source, folder, listing, text_field, advance)

        # An absent mount looks like an emptied folder, and must not cost a store its states.
        if is_absent and self._sources.count_documents(source):
            self.out_of_reach.append(source.path)
            return
        for folder, path in self._sources.folders_but(source, met):
            if not path.startswith(tuple(unlisted)):
                self._sources.save_folder(folder._replace(fingerprint=None))
                self._remove_files_but(folder, set())
                self._sources.remove_folder(folder)

    def _sync_folder(
        self, source: Source, folder: Folder, listing: Listing, text_field: str, advance: Advance
    ) -> None:
        fingerprint = listing.fingerprint and digest(listing.fingerprint, text_field, SUFFIXES)
        if fingerprint == folder.fingerprint:
            self.counts.unchanged += folder.documents
            self.counts.ignored += folder.ignored
            advance(len(listing.names))
            return

        self._sources.save_folder(folder := folder._replace(fingerprint=None, problem=None))
        met: set[int] = set()
        documents, ignored, failed = 0, self.counts.ignored, self.counts.failed
        for path in listing.paths():
            if (kind := kind_of(path)) and may_be_file(source.root / path):
                met.add((file := self._documents.file(folder, path)).id)
                documents += self._sync_file(
                    source, Target(source.root, path, kind, text_field), file
                )
            else:
                self.counts.ignored += 1
                if not kind and "~$" not in path:  # Word's marks are of no kind
                    suffixes = Path(path.lower()).suffixes[-2 if path.endswith(".gz") else -1 :]
                    self._unread_suffixes["".join(suffixes)] += 1
                fingerprint = "" if kind else fingerprint  # it may be out of sight only for now
            self._store.catalog.commit_if_due()
            advance(1)
        self._remove_files_but(folder, met)
        # A failure is reported by every run.
        if fingerprint and failed == self.counts.failed and not self._budget.ran_out:
            ignored = self.counts.ignored - ignored
            done = folder._replace(fingerprint=fingerprint, documents=documents, ignored=ignored)
            self._sources.save_folder(done)

    def _sync_file(self, source: Source, target: Target, known: File) -> int:
        """Returns how many documents it has."""
        try:
            file = self._intake.update(target, known)
        except OSError as error:  # perhaps only for now, so its documents stay
            problem = unreadable(error)
            self._fail(source, target.path, problem, new=problem != known.problem)
            self._documents.mark_unread(known.id, problem)
            return 0
        if self._budget.ran_out:
            return 0
        count, was_read = self._documents.count_in_file(file.id), file.reading != known.reading
        self.counts.unchanged += 0 if was_read else count
        if file.problem:
            self._fail(source, target.path, file.problem, new=was_read)
        elif not count:
            self.counts.ignored += 1
            if was_read:
                self._reporter.note(f"skipped {source.root / target.path}: it holds no text")
        return count

    def _remove_files_but(self, folder: Folder, kept: set[int]) -> None:
        for file_id in self._documents.file_ids(folder):
            if file_id not in kept:
                self.counts.removed += self._documents.remove_file(file_id)
                self._store.catalog.commit_if_due()

    def _fail_to_list(self, source: Source, folder: Folder, path: str, error: OSError) -> None:
        problem = unreadable(error)
        self._fail(source, path or ".", problem, new=problem != folder.problem)
        self._sources.save_folder(folder._replace(fingerprint=None, problem=problem))
        if self._sources.count_documents(source, path):
            self.out_of_reach.append(source.path / path)

    def _fail(self, source: Source, path: str, reason: str, *, new: bool) -> None:
        self.counts.failed += 1
        self.failures.append(Failure(path, str(source.root), reason, new))
        (self._reporter.warn if new else self._reporter.note)(f"{source.root / path}: {reason}")
