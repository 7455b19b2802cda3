"""A recipe's sources in memory, and neighbourhoods drawn from them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random

import numpy as np

from statecache.corpus.contents import Document
from statecache.corpus.patterns import Rules
from statecache.errors import InputError
from statecache.ingest.sources import contents_of
from statecache.progress import SILENT, Reporter
from statecache.store.ids import texts_under
from statecache.store.store import Store
from statecache.train.bm25 import InMemoryBm25, terms
from statecache.train.recipe import Source
from statecache.train.records import Passage, Record, prose_records, read_data


class LoadedSource:
    def __init__(self, recipe: Source, records: Sequence[Record]) -> None:
        self.recipe, self.records = recipe, records
        texts = (" ".join(passage.text for passage in record.passages) for record in records)
        self._index = InMemoryBm25(texts) if recipe.neighbours == "retrieved" else None

    def neighbourhood(self, rng: Random) -> Iterator[Record]:
        """A random record, then those most apt to be taken for it."""
        first, count = rng.randrange(len(self.records)), len(self.records)
        if self._index is None:  # in the files' order, which keeps to one subject for a while
            return (self.records[(first + offset) % count] for offset in range(count))
        passages, questions = self.records[first]
        opening = passages[0].text[: len(passages[0].text) // 2]
        scores = self._index.scores(terms(rng.choice(questions).question if questions else opening))
        scores[first] = np.inf
        return (self.records[at] for at in np.argsort(-scores, kind="stable"))

    def sample(self, most: int) -> Sequence[Record]:
        """Evenly spaced, so that every subject has its share."""
        return self.records[:: len(self.records) // most + 1]


def load_source(
    source: Source, data: Path, reporter: Reporter = SILENT
) -> tuple[LoadedSource, LoadedSource]:
    """The part to train on, and the tail that is held out for validation."""
    records = list(_read(source, data, reporter))
    name = source.files or source.documents or source.store
    if not records:
        raise InputError(f"no text matches {name} in {data}: check --data and the recipe")
    if source.task == "labelled" and not any(record.questions for record in records):
        raise InputError(f'{name} has no questions: leave out task = "labelled" to have them made')
    kept = source.kept(len(records))
    return LoadedSource(source, records[:kept]), LoadedSource(source, records[kept:])


def _read(source: Source, data: Path, reporter: Reporter) -> Iterator[Record]:
    if source.store:
        return _from_store(data / source.store, reporter)
    if source.documents:
        return _from_documents(data / source.documents, reporter)
    paths = matching_files(str(source.files), data)
    return (record for path in paths for record in read_data(path))


def matching_files(glob: str, data: Path) -> list[Path]:
    pattern = Path(glob)
    return sorted((data / pattern.anchor).glob(str(pattern.relative_to(pattern.anchor))))


def _from_store(folder: Path, reporter: Reporter) -> Iterator[Record]:
    with Store.reading(folder, reporter.warn) as store, store.transaction():
        text_ids = texts_under(store.catalog, "*").tolist()
        chunks = [store.chunks.by_text(text_id, None) for text_id in text_ids]
    return (Record([Passage(chunk.text)]) for chunk in chunks if chunk)


def _from_documents(source: Path, reporter: Reporter) -> Iterator[Record]:
    """The prose among what `encode` would read there."""
    for item in contents_of(source, Rules(), prose_only=True) if source.exists() else ():
        if isinstance(item, Document):
            yield from prose_records(item.text)
        else:
            reporter.warn(f"skipped {item.reason}")
