"""A store that a release has written opens whole, and answers as it did, in every later one."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from support import contents, substance

from statecache.config import Choices
from statecache.pipeline.setup import Setup
from statecache.store.catalog import FORMAT
from statecache.store.faiss_files import MappedIndex, windows_of
from statecache.store.store import Store

STORES = ("mamba2", "granite", "llama", "mamba1")


@pytest.fixture(params=[(n, name) for n in range(1, FORMAT + 1) for name in STORES], ids=str)
def recorded(request, cli):
    """Unpacks it as the command's store. Gives each command that was run then, with its JSON."""
    version, name = request.param
    with tarfile.open(Path(__file__).with_name("frozen") / f"format-{version}.tar.xz") as archive:
        archive.extractall(cli.folder, filter="data")
    shutil.move(cli.folder / name / "store", cli.store)
    shutil.move(cli.folder / name / "docs", cli.folder)
    return json.loads((cli.folder / name / "recorded.json").read_text())


def only(fields, *names):
    return {name: fields[name] for name in names}


def test_it_opens_whole_and_answers_as_it_did(cli, recorded):
    before, [(_, status), (_, listed), *asked] = contents(cli.store), recorded
    cli("check", "--deep")
    held = ("codec", "calibration", "chunk_tokens", "documents", "chunks", "states", "pending")
    assert only(cli.json("status"), *held, "rules") == only(status, *held, "rules")
    for now, then in zip(*(by_path(it) for it in (cli.json("ls"), listed)), strict=True):
        assert only(now, "path", "chunks", "states") == only(then, "path", "chunks", "states")

    for arguments, then in asked:
        now = cli.json(*arguments)
        assert only(now, "answer", "tokens") == only(then, "answer", "tokens")
        for source, old in zip(now["sources"], then["sources"], strict=True):
            place = ("id", "path", "line", "metadata", "text")
            assert only(source, *place, "cached") == only(old, *place) | {"cached": True}
            assert source["score"] == pytest.approx(old["score"], abs=1e-3)
        likeliest = dict(now["trace"]["first_logprobs"])
        for token, logprob in then["trace"]["first_logprobs"][:10]:
            assert likeliest[token] == pytest.approx(logprob, abs=1e-3)
    assert contents(cli.store) == before


def test_it_takes_new_text_and_encodes_none_of_the_old_again(cli, recorded):
    (_, status), *_ = recorded
    (cli.folder / "docs/forgotten.txt").write_text("Puffins nest on the cliffs.")
    # Its own source is gone. While that stands in the store, the run fails, but does its work.
    chunks = cli.json("encode", "docs", "--exclude", "*.log", exit=1)["chunks"]
    assert (chunks["encoded"], chunks["pending"]) == (1, 0)
    cli("rm", status["sources"][0])
    assert cli.paths("final", "--retriever", "bm25") == ["long.md"]
    cli("gc")
    cli("check", "--deep")
    assert cli.json("status")["states"] == status["states"] + 1
    assert cli.paths("puffins on the cliffs", "--retriever", "bm25")[0] == "forgotten.txt"


def test_its_keys_words_and_indexes_are_what_would_be_made_now(cli, recorded):
    with Store.reading(cli.store, pytest.fail) as store:
        reader = Setup(store, Choices()).reader
        for text, *measured in store.catalog.rows("SELECT text, tokens, state_key FROM texts"):
            assert [*reader.measure(text)] == measured
        [file] = store.indexes.listed()
        index = MappedIndex(store.indexes.map(file))
        windows, ids = windows_of(next(store.vectors.pages(file.ids)), store.vectors.dimensions())
        assert all(id in index.search(it, 50, None) for it, id in zip(windows, ids, strict=True))
    held = substance(cli.store)["words"]
    with Store.writing(cli.store, pytest.fail) as store, store.transaction():
        store.words.rebuild()
    assert substance(cli.store)["words"] == held


def by_path(listed):
    return sorted(listed["files"], key=lambda file: file["path"])
