"""Bring the catalog's text up to date with the sources. No model work happens here."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from statecache.corpus.readers import (
    KINDS_READ,
    Contents,
    Document,
    Kind,
    Problem,
    kind_of,
    read_file,
)
from statecache.corpus.walk import is_covered, may_be_file, root_of, walk
from statecache.errors import InputError
from statecache.files import digest, file_digest, signature
from statecache.pipeline.setup import Setup
from statecache.progress import Reporter
from statecache.store.documents import File, Source

PROBLEMS_NAMED = 3  # for each file; the rest are counted
CHUNK_ID_CHARS = 16


class DocumentCounts(msgspec.Struct):
    added: int = 0
    changed: int = 0
    removed: int = 0
    unchanged: int = 0
    ignored: int = 0  # files that are empty, or of a kind that is not read
    failed: int = 0  # files that could not be read, wholly or in part


class Failure(msgspec.Struct):
    path: str
    root: str
    reason: str
    new: bool  # False if an earlier run has reported it


def require_text(paths: Sequence[Path], store: Path) -> None:
    """Refuse paths that are missing, or hold nothing to read, before the store is touched."""
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist: check the path")
    first_problem = None
    for item in (item for source in paths for item in _contents(source, store)):
        if isinstance(item, Document):
            return
        first_problem = first_problem or item.reason
    where = paths[0] if len(paths) == 1 else "any of the paths"
    remedy = first_problem or f"give it some {KINDS_READ}"
    raise InputError(f"nothing to read in {where}: {remedy}")


def _contents(source: Path, store: Path) -> Contents:
    unlisted: list[OSError] = []
    for name in walk(source, store, lambda _, error: unlisted.append(error)):
        path, kind = root_of(source) / name, kind_of(name)
        try:
            for item in read_file(path, kind) if kind and path.is_file() else ():
                yield item if isinstance(item, Document) else Problem(f"{name}: {item.reason}")
        except OSError as error:
            yield Problem(f"{name}: {_unreadable(error)}")
    yield from (Problem(f"{error.filename}: {_unreadable(error)}") for error in unlisted)


def _unreadable(error: OSError) -> str:
    return f"it cannot be read ({error.strerror}); check its permissions"


class Sync:
    def __init__(self, setup: Setup, reporter: Reporter) -> None:
        self._setup, self._reporter = setup, reporter
        self._store, self._documents = setup.store, setup.store.documents
        self.counts = DocumentCounts()
        self.failures: list[Failure] = []
        self.absent_sources: list[Path] = []

    def run(self) -> None:
        with self._store.transaction(), self._reporter.task("reading", None, "files") as advance:
            sources = self._documents.sources()
            paths = {source.path for source in sources}
            inner = {source for source in sources if is_covered(source.path, paths)}
            for source in sources:
                if source not in inner:
                    self._sync_source(source, advance)
            for source in inner:  # its files now belong to the folder around it
                self.counts.removed += self._documents.remove_source(source)
            self._documents.remove_unused_texts()

    def _sync_source(self, source: Source, advance: Callable[[int], None]) -> None:
        met: set[int] = set()
        unlisted: list[str] = []

        def note_unlisted(folder: str, error: OSError) -> None:
            unlisted.append(folder)
            self._fail_to_open(source, folder or ".", error)
            met.add(self._documents.file(source, folder or ".").id)

        is_absent = True
        usable = os.path.exists(source.path) and root_of(source.path) == source.root
        for path in walk(source.path, self._store.folder, note_unlisted) if usable else ():
            is_absent = False
            if (kind := kind_of(path)) and may_be_file(source.root / path):
                file = self._documents.file(source, path)
                met.add(file.id)
                self._sync_file(source, path, file, kind)
            else:
                self.counts.ignored += 1
            self._store.catalog.commit_if_due()
            advance(1)

        # An absent mount looks like an emptied folder, and must not cost a store its states.
        if is_absent and not unlisted and self._documents.count_in_source(source):
            self.absent_sources.append(source.path)
            return
        kept = tuple(unlisted)
        listed = self._documents.file_paths(source)
        for file_id in [id for id, path in listed if id not in met and not path.startswith(kept)]:
            self.counts.removed += self._documents.remove_file(file_id)
            self._store.catalog.commit_if_due()

    def _sync_file(self, source: Source, path: str, known: File, kind: Kind) -> None:
        location = source.root / path
        try:
            # Taken before reading, so that an edit made meanwhile shows in the next run.
            file = known._replace(signature=signature(location.stat()))
            if file.signature != known.signature:
                file = file._replace(digest=file_digest(location))
            changed = file.digest != known.digest
            if changed:
                file = self._read(source, path, file, kind)
        except OSError as error:  # perhaps only for now, so its documents stay
            self._fail_to_open(source, path, error)
            return
        if file != known:
            self._documents.save_file(file)

        count = self._documents.count_in_file(file.id)
        self.counts.unchanged += 0 if changed else count
        if file.problem:
            self._fail(source, path, file.problem, new=changed)
        elif not count:
            self.counts.ignored += 1
            if changed:
                self._reporter.note(f"skipped {location}: it holds no text")

    def _read(self, source: Source, path: str, file: File, kind: Kind) -> File:
        file = file._replace(reading=file.reading + 1)
        # A long file spans commits, and until its last it matches nothing on disk.
        self._documents.save_file(file._replace(signature=None, digest=None))
        problems: list[str] = []
        unnamed = 0
        for item in read_file(source.root / path, kind):
            if not isinstance(item, Problem):
                self._put(source, path, file, item, kind)
                self._store.catalog.commit_if_due()
            elif len(problems) < PROBLEMS_NAMED:
                problems.append(item.reason)
            else:
                unnamed += 1
        self.counts.removed += self._documents.remove_unmet(file)
        problems += [f"and {unnamed:,} more"] if unnamed else []
        return file._replace(problem=". ".join(problems) or None)

    def _put(self, source: Source, path: str, file: File, document: Document, kind: Kind) -> None:
        current = digest(document.text, document.metadata)
        document_id, former = self._documents.put(file, document, current)
        if former == current:
            self.counts.unchanged += 1
            return
        self.counts.added += former is None
        self.counts.changed += former is not None

        from statecache.corpus.chunker import chunk_spans  # needs numpy; an idle run does not

        reader, text = self._setup.reader, document.text
        limit = reader.settings.chunk_tokens - len(reader.prompts.separator)
        line_offset = counted_to = 0
        for start, end in chunk_spans(text, limit, reader.model.tokenizer.count, prose=kind.prose):
            if document.row is None:
                line_offset += text.count("\n", counted_to, start)
                counted_to = start
            piece = text[start:end]
            text_digest = digest(piece)
            text_id = self._documents.text_id(text_digest)
            if text_id is None:
                tokens = reader.prompts.chunk(piece)
                key = reader.state_key(tokens)
                text_id = self._documents.add_text(text_digest, len(tokens), key, piece)
            name = digest(str(source.root), path, document.key, text_digest)[:CHUNK_ID_CHARS]
            self._documents.add_chunk(name, document_id, text_id, line_offset)

    def _fail_to_open(self, source: Source, path: str, error: OSError) -> None:
        file, problem = self._documents.file(source, path), _unreadable(error)
        self._fail(source, path, problem, new=problem != file.problem)
        self._documents.save_file(file._replace(signature=None, digest=None, problem=problem))

    def _fail(self, source: Source, path: str, reason: str, *, new: bool) -> None:
        self.counts.failed += 1
        self.failures.append(Failure(path, str(source.root), reason, new))
        (self._reporter.warn if new else self._reporter.note)(f"{source.root / path}: {reason}")
