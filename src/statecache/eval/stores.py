"""The store that rows are measured on. Its states are made when a question needs them."""

import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from statecache.engine.chunk_encoder import ChunkEncoder
from statecache.engine.interface import Reading
from statecache.ingest.encode import encode
from statecache.ingest.options import Options
from statecache.ingest.store_config import new_config
from statecache.progress import SILENT, Reporter
from statecache.query.states import Misses, StateLoader
from statecache.settings import Overrides
from statecache.store.chunks import Chunk
from statecache.store.store import Store


class Shelf(NamedTuple):
    store: Store
    texts_by_document: dict[str, dict[str, int]]

    def texts(self, documents: Sequence[str]) -> dict[str, int]:
        """Their chunks' texts in order, as ids by digest. A repeated text keeps its first place."""
        each = (self.texts_by_document.get(document, {}) for document in documents)
        return {digest: text_id for texts in each for digest, text_id in texts.items()}


@contextmanager
def scratch_shelf(
    documents: Sequence[str], overrides: Overrides, reporter: Reporter
) -> Iterator[Shelf]:
    """A temporary store of text and vectors alone."""
    overrides = overrides.with_flags(max_state_size=0)
    with tempfile.TemporaryDirectory(prefix="statecache-eval-") as scratch:
        corpus, folder = Path(scratch, "documents.jsonl"), Path(scratch, "store")
        if documents:
            corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
            encode(folder, [corpus], overrides, _WithoutNotes(reporter), Options(max_state_bytes=0))
        else:
            with Store.writing(folder, reporter.warn) as store:
                store.create(*new_config(overrides))
        with Store.reading(folder, reporter.warn) as store:
            with store.transaction():
                by_line = store.chunks.texts_by_line()
            yield Shelf(store, {documents[line - 1]: texts for line, texts in by_line.items()})


@contextmanager
def users_shelf(folder: Path, reporter: Reporter) -> Iterator[Shelf]:
    with Store.reading(folder, reporter.warn) as store:
        yield Shelf(store, {})


class MeteredLoader(StateLoader):
    """Books the reading of missing states to an account of its own, not to the question's."""

    def __init__(self, store: Store, encoder: ChunkEncoder) -> None:
        super().__init__(store, encoder, SILENT)
        self.prefix(Misses())
        self.tokens, self.seconds = 0, 0.0

    def _read(self, chunks: Sequence[Chunk], misses: Misses) -> dict[str, Reading]:
        own, started = Misses(), time.perf_counter()
        readings = super()._read(chunks, own)
        if own.tokens_read:
            self.tokens += own.tokens_read
            self.seconds += time.perf_counter() - started
        return readings


class _WithoutNotes(Reporter):
    """They would name temporary files."""

    def __init__(self, reporter: Reporter) -> None:
        self.warn, self.task = reporter.warn, reporter.task  # type: ignore[method-assign]
