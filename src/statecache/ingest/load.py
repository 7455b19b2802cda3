"""Loading one file: from its bytes to its documents and chunks in the catalog."""

import re
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

import msgspec

from statecache.corpus.contents import Document, Problem
from statecache.corpus.patterns import Rules
from statecache.corpus.readers import Kind
from statecache.corpus.sandbox import GaveUp, Job, ReaderFailed, Sandbox
from statecache.corpus.secrets import holds_secret
from statecache.files import digest, file_digest, signature, wait_for_clock_tick
from statecache.ingest.budget import Budget
from statecache.session import Session
from statecache.settings import DEFAULT_TEXT_FIELD
from statecache.store.documents import File, KnownDocument, Place
from statecache.store.words import label_of

READERS_VERSION = 2  # raise it when a fix changes what a file gives: all are then read again
PROBLEMS_NAMED = 3  # for each file; the rest are counted
CHUNK_ID_CHARS = 16
MIN_WAIT_S = 5.0  # for a parser, before its file counts as too slow for --max-time

_WORD = re.compile(r"(?<!\S)(?!(?:#+|`{3,})(?!\S))\S+")  # but not the marks of headings and code


class DocumentCounts(msgspec.Struct):
    added: int = 0
    changed: int = 0
    removed: int = 0
    unchanged: int = 0
    ignored: int = 0  # files that are empty, secret, links to elsewhere, or of another kind
    failed: int = 0  # files that could not be read, wholly or in part


class Target(NamedTuple):
    root: Path
    path: str
    kind: Kind
    rules: Rules
    is_named: bool  # so it is read even if it holds a secret


class Bookmark(msgspec.Struct):
    """Progress through a file. The next run resumes from it, if the file is unchanged."""

    signature: str
    read_as: str
    documents: int = 0  # that are done with
    document_id: int | None = None  # of the next, if it is begun,
    parts: int = 0  # and how many of its parts are done
    too_short_s: float | None = None  # a time limit under which it made no progress


class Part(NamedTuple):
    text: str
    page: int | None
    lines: int  # before it


def read_as(rules: Rules) -> str:
    """Everything besides a file's bytes that affects its documents."""
    return f"{READERS_VERSION}:{rules.encoding or ''}:{rules.text_field or DEFAULT_TEXT_FIELD}"


class FileLoader:
    def __init__(
        self, session: Session, sandbox: Sandbox, budget: Budget, max_time_s: float
    ) -> None:
        self._session, self._sandbox = session, sandbox
        self._budget, self._max_time_s = budget, max_time_s
        self._catalog, self._documents = session.store.catalog, session.store.documents
        self.counts = DocumentCounts()

    def update(self, target: Target, known: File) -> File:
        """Read the file if it has changed, and if there is time. May raise OSError."""
        location = target.root / target.path
        stat = location.stat()
        seen, way = signature(stat), read_as(target.rules)
        is_current = known.read_as == way and not (known.has_secret and target.is_named)
        if is_current and seen == known.signature:
            return known
        mark = msgspec.json.decode(known.bookmark or "null", type=Bookmark | None)
        if not mark or (mark.signature, mark.read_as) != (seen, way):
            mark = Bookmark(seen, way)
        is_too_slow = mark.too_short_s is not None and self._max_time_s <= mark.too_short_s
        if is_too_slow or self._budget.is_spent():
            return known

        wait_for_clock_tick(stat)
        if not _has_same_bytes(location, seen, known):
            file = known._replace(modified=stat.st_mtime, signature=None, digest=None)
            file = self._read(target, file, mark)
        elif is_current:
            file = known._replace(signature=seen)
        else:
            file = self._read(target, known._replace(signature=seen), mark)
        self._documents.save_file(file)
        self._budget.note_work()
        return file

    def _read(self, target: Target, file: File, mark: Bookmark) -> File:
        """A long file spans commits, and counts as unread until its last."""
        file = file._replace(read_as=file.read_as and "")  # until it is wholly read in one way
        if not (mark.documents or mark.parts):
            file = file._replace(reading=file.reading + 1, has_secret=False)
        # After a kill the bookmark would lag behind the commits, so only a clean stop saves it.
        self._documents.save_file(file := file._replace(bookmark=None))
        self.counts.unchanged += mark.documents
        location, rules = target.root / target.path, target.rules
        text_field = rules.text_field or DEFAULT_TEXT_FIELD
        job = Job(location, target.kind, text_field, rules.encoding, mark.documents)
        problems, unnamed, mark.too_short_s = list[str](), 0, None
        is_refused = False
        try:
            for item in self._sandbox.read(job, lambda waited_s: self._gives_up(mark, waited_s)):
                if not isinstance(item, Problem):
                    if target.is_named or not holds_secret(target.path, item):
                        self._put(target, file, item, mark)
                    else:
                        file = file._replace(has_secret=True)
                    mark.documents, mark.document_id, mark.parts = mark.documents + 1, None, 0
                    continue
                is_refused |= item.is_refusal
                if len(problems) < PROBLEMS_NAMED and item.reason not in problems:
                    problems.append(item.reason)
                else:
                    unnamed += 1
        except GaveUp:
            too_slow = "it takes longer to read than --max-time leaves; run once with a longer one"
            problem = None if mark.too_short_s is None else too_slow
            return file._replace(problem=problem, bookmark=msgspec.json.encode(mark).decode())
        except ReaderFailed as error:
            problems.append(str(error))
            is_refused = True
        # A file with a digest is unchanged, so its earlier documents are still valid.
        removed = 0 if is_refused and file.digest else self._documents.remove_unseen(file)
        self.counts.removed += removed
        problems += [f"and {unnamed:,} more"] if unnamed else []

        # Hashed only now, so that a file past a limit is refused without being read.
        has_documents = self._documents.count_in_file(file.id)
        if problems and removed and not has_documents:
            problems.append("Its earlier text has left the store")
        hashed = (file.digest or file_digest(location)) if has_documents else None
        is_unchanged = signature(location.stat()) == mark.signature
        file = file._replace(signature=mark.signature, digest=hashed if is_unchanged else None)
        return file._replace(problem=". ".join(problems) or None, read_as=mark.read_as)

    def _gives_up(self, mark: Bookmark, waited_s: float) -> bool:
        """A parser cannot be resumed, so one that outlasts this run would outlast every run."""
        if not (self._budget.is_spent() or waited_s > max(self._max_time_s, MIN_WAIT_S)):
            return False
        if waited_s > max(self._max_time_s / 2, MIN_WAIT_S):
            mark.too_short_s = self._max_time_s
        return True

    def _put(self, target: Target, file: File, document: Document, mark: Bookmark) -> None:
        current = digest(document.text, document.metadata)
        if mark.document_id is None:
            self._begin_job()
            known = self._documents.unseen(file, document.key)
            is_kept = known and (
                known.digest == current or self._matches_format_1(file, known, document)
            )
            line = document.row or (1 if target.kind.lines else None)
            document_id = self._documents.put(file, known, document, line, current * bool(is_kept))
            if is_kept:
                self.counts.unchanged += 1
                return
            self.counts.added += known is None
            self.counts.changed += known is not None
            mark.document_id = document_id
        else:
            self.counts.changed += 1
        for part in islice(_parts(document), mark.parts, None):
            if mark.parts:
                self._begin_job()
            self._add_chunks(target, document, mark.document_id, part)
            mark.parts += 1
        self._documents.finish(mark.document_id, current)

    def _begin_job(self) -> None:
        self._catalog.commit_if_due()
        if self._budget.is_spent():
            raise GaveUp
        self._budget.note_work()

    def _matches_format_1(self, file: File, known: KnownDocument, document: Document) -> bool:
        """Whether a file from a format 1 store is unchanged, and parses to the same words."""
        if file.read_as is not None or not file.digest:
            return False
        if known.digest == digest(document.text, known.metadata):
            return True
        stored = (word for text in self._documents.texts_of(known.id) for word in _words(text))
        return all(old == new for old, new in zip_longest(stored, _words(document.text)))

    def _add_chunks(self, target: Target, document: Document, document_id: int, part: Part) -> None:
        for full_text, place in self._cut(document, part, target.kind):
            text_digest = digest(full_text)
            text_id = self._documents.text_id(text_digest)
            if text_id is None:
                tokens, key = self._session.encoder.measure(full_text)
                labels = label_of(target.path)
                text_id = self._documents.add_text(text_digest, tokens, key, full_text, labels)
            name = digest(str(target.root), target.path, document.key, text_digest)
            self._documents.add_chunk(name[:CHUNK_ID_CHARS], document_id, text_id, place)

    def _cut(self, document: Document, part: Part, kind: Kind) -> Iterator[tuple[str, Place]]:
        """Each chunk as the model reads it, and its place."""
        from statecache.corpus.chunker import cut  # needs numpy; a no-op run does not

        encoder, (text, page, lines), counted_to = self._session.encoder, part, 0
        limit = encoder.settings.chunk_tokens - len(encoder.prompts.separator)
        count_tokens = encoder.model.tokenizer.count
        for start, end, heading, lead in cut(
            text, limit, count_tokens, kind.markup, document.title
        ):
            lines += text.count("\n", counted_to, start)
            counted_to = start
            place = Place(lines if document.row is None else 0, page, heading, len(lead))
            yield lead + text[start:end], place


def _has_same_bytes(location: Path, seen: str, known: File) -> bool:
    if seen == known.signature:
        return True
    same_size = known.signature and known.signature.split(":")[0] == seen.split(":")[0]
    return bool(same_size and known.digest and file_digest(location) == known.digest)


def _parts(document: Document) -> Iterator[Part]:
    """No chunk crosses a part's end."""
    from statecache.corpus.chunker import part_spans

    pages = enumerate(document.text.split("\f"), 1) if document.paged else ()
    for page, text in pages or [(None, document.text)]:
        lines = 0
        for start, end in part_spans(text):
            yield Part(text[start:end], page, lines)
            lines += text.count("\n", start, end)


def _words(text: str) -> Iterator[str]:
    return (match[0] for match in _WORD.finditer(text))
