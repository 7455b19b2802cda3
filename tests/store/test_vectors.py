import numpy as np
import pytest

from statecache.pipeline.budget import Budget
from statecache.pipeline.upkeep import write_indexes
from statecache.store import nearest
from statecache.store.store import Store
from statecache.store.vectors import SEGMENT_TEXTS


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def store(tmp_path, warnings):
    with Store.writing(tmp_path, warnings.append) as store:
        with store.catalog.creating():
            pass
        yield store


def test_faiss_files_agree_with_exact_search_and_only_changed_ones_are_rewritten(
    store, warnings, monkeypatch
):
    monkeypatch.setattr(nearest, "FEW_TEXTS", 10)
    rng = np.random.default_rng(0)
    ids = [*range(1, 30), *range(2 * SEGMENT_TEXTS - 10, 2 * SEGMENT_TEXTS + 10)]
    windows = {id: rng.standard_normal((rng.integers(1, 4), 8), np.float32) for id in ids}
    question = rng.standard_normal(8, np.float32)
    windows[5] = np.tile(9 * question, (50, 1))  # one text that would fill every place
    with store.transaction():
        store.catalog.execute_many("INSERT INTO texts VALUES (?1, ?1, 1, ?1, '')", zip(ids))
    store.vectors.commit({id: vectors.tobytes() for id, vectors in windows.items()}, 8)

    def assert_exact(indexed_segments):
        best = sorted(windows, key=lambda id: -(windows[id] @ question).max())[:10]
        with store.transaction():
            assert store.nearest.load_indexes().keys() == indexed_segments
            assert store.nearest.best(question, 10, None) == best

    assert_exact(set())
    write_indexes(store, Budget())
    assert_exact({0, 1, 2})
    before = set(store.folder.glob("index-*"))

    del windows[5]
    with store.transaction():
        store.catalog.execute("DELETE FROM texts WHERE id = 5")
    assert_exact({1, 2})
    write_indexes(store, Budget())
    assert_exact({0, 1, 2})
    store.tidy()
    assert len(before ^ set(store.folder.glob("index-*"))) == 2

    assert not warnings
    (store.folder / store.vectors.indexes()[0][1]).write_text("x")
    del store.nearest  # which has loaded the file
    assert_exact({1, 2})
    assert ["missing or damaged" in warning for warning in warnings] == [True]
