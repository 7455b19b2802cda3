"""What a large store does, with its thresholds brought down, against exhaustive search."""

from fnmatch import fnmatchcase
from random import Random

import numpy as np
import pytest
from support import flip_a_bit, sentences

from statecache.ingest.budget import Budget
from statecache.ingest.compact import write_indexes
from statecache.store import bm25, indexes, nearest
from statecache.store.store import Store

DIMENSIONS = 16


class Growing:
    """A store, and beside it the same vectors in a dict."""

    def __init__(self, store, warnings):
        self.store, self.warnings, self.windows = store, warnings, {}
        self.rng = np.random.default_rng(0)
        self.topics = self.rng.standard_normal((30, DIMENSIONS), np.float32)

    def vectors(self, count):
        noise = self.rng.standard_normal((count, DIMENSIONS), np.float32)
        vectors = self.rng.choice(self.topics, count) + noise / 2
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def add(self, count, windows=None):
        with self.store.transaction():
            texts = (self.rng.bytes(8).hex() for _ in range(count))
            ids = [self.store.documents.add_text(text, 1, text, text, "") for text in texts]
        new = {id: self.vectors(1 + id % 2) if windows is None else windows for id in ids}
        self.windows |= new
        self.store.vectors.commit({id: it.tobytes() for id, it in new.items()}, DIMENSIONS)
        return ids

    def remove(self, ids):
        with self.store.transaction():
            for id in ids:
                self.store.catalog.execute("DELETE FROM texts WHERE id = ?", id)
                del self.windows[id]

    def index(self, **options):
        write_indexes(self.store, Budget(), **options)
        self.store.tidy()
        return self.store.indexes.listed()

    def recall(self, among=None, questions=None):
        shares, ids = [], self.windows if among is None else among.tolist()
        for question in self.vectors(10) if questions is None else questions:
            exact = sorted(ids, key=lambda id: -(self.windows[id] @ question).max())[:10]
            with self.store.transaction():
                found = self.store.nearest.best(question, 10, among)
            assert len(found) == 10
            assert set(found) <= set(ids)
            shares.append(len({*found} & {*exact}) / 10)
        return np.mean(shares)


@pytest.fixture
def growing(tmp_path, monkeypatch):
    monkeypatch.setattr(indexes, "FEW_TEXTS", 20)
    monkeypatch.setattr(indexes, "MAX_TEXTS", 1500)
    monkeypatch.setattr(nearest, "EXACT_TEXTS", 200)
    warnings = []
    with Store.writing(tmp_path, warnings.append) as store:
        with store.catalog.creating():
            pass
        yield Growing(store, warnings)


def test_the_index_changes_kind_as_it_grows_and_each_text_is_written_a_few_times(growing):
    written = set()
    for batch in range(60):
        growing.add(50)
        written.update(files := growing.index())
        assert len(files) <= 7
        if batch == 3:
            assert growing.recall() == 1
    assert sum(file.texts for file in written) < 5 * len(growing.windows)
    assert max(file.texts for file in written) <= indexes.MAX_TEXTS
    for file in written:
        assert (file.head_bytes == file.bytes) == (file.texts <= nearest.EXACT_TEXTS)
    assert files[0].bytes < files[0].texts * 1.5 * 4 * DIMENSIONS / 2
    assert growing.recall() >= 0.95


def test_a_small_change_rewrites_nothing_and_is_seen_at_once(growing):
    ids = growing.add(1000)
    [before] = growing.index()
    [question] = questions = growing.vectors(1)
    closest = sorted(ids, key=lambda id: -(growing.windows[id] @ question).max())
    growing.remove(closest[:60])
    [new] = growing.add(1, questions)
    assert [file.name for file in growing.index()] == [before.name]
    assert growing.recall(questions=questions) >= 0.9
    with growing.store.transaction():
        assert growing.store.nearest.best(question, 1, None) == [new]

    assert [(file.texts, file.dead) for file in growing.index(purge=True)] == [(940, 0)]
    growing.remove(closest[60:400])
    assert [(file.texts, file.dead) for file in growing.index()] == [(600, 0)]
    growing.remove(closest[400:])
    assert [file.texts for file in growing.index()] == [1]
    assert len(list(growing.store.folder.glob("index-*"))) == 1


@pytest.mark.parametrize("texts", [0, 1, 150])
def test_exact_vectors_are_searched_without_faiss_as_with_it(growing, texts):
    ids = growing.add(150)
    with growing.store.transaction():
        data, _ = nearest.build(growing.store.vectors, range(ids[0], ids[0] + texts), texts)
    ours, theirs = nearest.ExactIndex(data), nearest.FaissIndex(data)
    for question in growing.vectors(5):
        for wanted in (None, np.arange(100) % 3 == 1):
            assert ours.search(question, 20, wanted) == theirs.search(question, 20, wanted)


def test_one_text_cannot_fill_every_place(growing):
    growing.add(100)
    questions = growing.vectors(1)
    growing.add(1, np.tile(questions, (50, 1)))
    growing.index()
    assert growing.recall(questions=questions) == 1


@pytest.mark.parametrize("one_in", [2, 30, 150])
def test_a_filter_keeps_the_recall(growing, one_in):
    ids = growing.add(1600)
    growing.index()
    ids += growing.add(15)
    assert growing.recall(np.array(ids[::-one_in][::-1])) >= 0.95


@pytest.mark.parametrize("damage", ["missing", "empty", "head"])
def test_a_damaged_file_is_passed_over_for_the_catalog(growing, damage):
    growing.add(500)
    path = growing.store.indexes.path(*growing.index())
    if damage == "head":
        flip_a_bit(path, 8)
    else:
        path.unlink() if damage == "missing" else path.write_text("")
    assert growing.recall() == 1
    assert ["missing or damaged" in warning for warning in growing.warnings] == [True]


def test_words_are_scored_as_fts5_scores_them(growing, monkeypatch):
    store, rng = growing.store, Random(0)
    with store.transaction():
        texts = [sentences(1, rng, rng.randrange(5, 200))[0] for _ in range(150)]
        for text in dict.fromkeys(
            [*texts, *sentences(3000, rng, 20), "東京タワー", "Ferries ferried"]
        ):
            store.documents.add_text(text, 1, text, text, "ferry times" * (len(text) % 50 == 0))
    questions = [*sentences(20, rng, 6), "the", "東京", "ferry ferries", "zzz", "?"]

    def best(among):
        with store.transaction():
            return [bm25.Bm25(store.catalog, question).best(10, among) for question in questions]

    filters = None, np.arange(1, 3000, 3), np.arange(500, 520)
    exact = [found for among in filters for found in best(among)]
    monkeypatch.setattr(bm25, "EXACT_TEXTS", 0)
    for wanted, found in zip(exact, (it for among in filters for it in best(among)), strict=True):
        assert [*found.values()] == pytest.approx([*wanted.values()])

    lowered = {"SCORED_POSTINGS": 100, "SEEN_POSTINGS": 1500, "COUNTED_POSTINGS": 200}
    for name, value in (lowered | {"WINDOW_IDS": 64}).items():
        monkeypatch.setattr(bm25, name, value)
    for wanted, found in zip(exact, (it for among in filters for it in best(among)), strict=True):
        assert len(found) == len(wanted)
        assert [*found.values()] == pytest.approx([*wanted.values()], rel=0.1, abs=0.2)


def test_a_path_filter_matches_as_fnmatch_does(cli):
    names = ["a.md", "b.md", "A.md", "é.md", "[a].md", "x/a.md", "x/^.txt", "x/[.txt"]
    cli.encode({name: f"text {at}" for at, name in enumerate(names)})
    globs = ["*", "*.md", "?.md", "[!a].md", "[^a]*", "[a].md", "[[]a].md", "x/[*", "x/[^].*", "a"]
    with Store.reading(cli.store, print) as store, store.transaction():
        for glob in globs:
            ids = store.globs.subset(glob).texts.tolist()
            found = {store.chunks.by_text(id).origin.path for id in ids}
            assert found == {name for name in names if fnmatchcase(name, glob)}
