"""From one file on disk to its documents and chunks in the catalog."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from statecache.corpus.contents import Document, Problem
from statecache.corpus.readers import Kind, read_file
from statecache.files import digest, file_digest, outwait_tick, signature
from statecache.pipeline.budget import Budget
from statecache.pipeline.setup import Setup
from statecache.store.documents import File, Place
from statecache.store.words import label_of

PROBLEMS_NAMED = 3  # for each file; the rest are counted
CHUNK_ID_CHARS = 16


class DocumentCounts(msgspec.Struct):
    added: int = 0
    changed: int = 0
    removed: int = 0
    unchanged: int = 0
    ignored: int = 0  # files that are empty, or of a kind that is not read
    failed: int = 0  # files that could not be read, wholly or in part


class Target(NamedTuple):
    root: Path
    path: str
    kind: Kind
    text_field: str


class Intake:
    def __init__(self, setup: Setup, budget: Budget, counts: DocumentCounts) -> None:
        self._setup, self._budget, self._counts = setup, budget, counts
        self._catalog, self._documents = setup.store.catalog, setup.store.documents

    def update(self, target: Target, known: File) -> File:
        """Read the file if it has changed, and if there is time. May raise OSError."""
        location = target.root / target.path
        stat = location.stat()
        seen = signature(stat)
        if seen == known.signature or self._budget.is_spent():
            return known
        outwait_tick(stat)
        same_size = known.signature and known.signature.startswith(f"{stat.st_size}:")
        if same_size and known.digest and file_digest(location) == known.digest:
            file = known._replace(signature=seen)
        else:
            file = known._replace(modified=stat.st_mtime, signature=None, digest=None)
            file = self._read(target, file._replace(reading=known.reading + 1))
            if self._budget.ran_out:
                return file
            # Hashed only now, so that a file past a limit is refused without being read.
            hashed = file_digest(location) if self._documents.count_in_file(file.id) else None
            held_still = signature(location.stat()) == seen
            file = file._replace(signature=seen, digest=hashed if held_still else None)
        self._documents.save_file(file)
        self._budget.note_work()
        return file

    def _read(self, target: Target, file: File) -> File:
        # A long file spans commits, and until its last it matches nothing on disk.
        self._documents.save_file(file)
        problems: list[str] = []
        unnamed = 0
        for item in read_file(target.root / target.path, target.kind, target.text_field):
            if self._budget.is_spent():
                return file
            if not isinstance(item, Problem):
                self._put(target, file, item)
                self._catalog.commit_if_due()
            elif len(problems) < PROBLEMS_NAMED and item.reason not in problems:
                problems.append(item.reason)
            else:
                unnamed += 1
        self._counts.removed += self._documents.remove_unmet(file)
        problems += [f"and {unnamed:,} more"] if unnamed else []
        return file._replace(problem=". ".join(problems) or None)

    def _put(self, target: Target, file: File, document: Document) -> None:
        current = digest(document.text, document.metadata)
        line = document.row or (1 if target.kind.lines else None)
        document_id, former = self._documents.put(file, document, line, current)
        if former == current:
            self._counts.unchanged += 1
            return
        self._counts.added += former is None
        self._counts.changed += former is not None
        for headed, place in self._cut(document, target.kind):
            text_digest = digest(headed)
            text_id = self._documents.text_id(text_digest)
            if text_id is None:
                tokens, key = self._setup.reader.measure(headed)
                labels = label_of(target.path)
                text_id = self._documents.add_text(text_digest, tokens, key, headed, labels)
            name = digest(str(target.root), target.path, document.key, text_digest)
            self._documents.add_chunk(name[:CHUNK_ID_CHARS], document_id, text_id, place)
        self._budget.note_work()

    def _cut(self, document: Document, kind: Kind) -> Iterator[tuple[str, Place]]:
        """Each chunk as the model reads it, and its place. None crosses a page's end."""
        from statecache.corpus.chunker import cut  # needs numpy; an idle run does not

        reader, title = self._setup.reader, document.title
        limit = reader.settings.chunk_tokens - len(reader.prompts.separator)
        count_tokens = reader.model.tokenizer.count
        pages = enumerate(document.text.split("\f"), 1) if document.paged else ()
        for page, text in pages or [(None, document.text)]:
            lines = counted_to = 0
            for start, end, heading, lead in cut(text, limit, count_tokens, kind.markup, title):
                if document.row is None:
                    lines += text.count("\n", counted_to, start)
                    counted_to = start
                yield lead + text[start:end], Place(lines, page, heading, len(lead))
