"""A store that a release has written opens whole, and answers as it did, in every later one."""

import pytest
from support import contents, substance, write_files

from statecache.session import Session
from statecache.settings.overrides import Overrides
from statecache.store.catalog import FORMAT
from statecache.store.nearest import FaissIndex, windows_of
from statecache.store.store import Store

STORES = [
    *((1, name) for name in ("mamba2", "granite", "llama", "mamba1")),
    (2, "granite"),
]
WORDS = ("--retriever", "bm25")


@pytest.fixture(params=STORES, ids=lambda store: "{}-{}".format(*store))
def recorded(request, thaw):
    return thaw(*request.param)


def only(fields, *names):
    return {name: fields[name] for name in names}


def test_it_opens_whole_and_answers_as_it_did(cli, recorded):
    before, [(_, status), (_, listed), *asked] = contents(cli.store), recorded
    cli("check", "--deep")
    held = ("codec", "calibration", "chunk_tokens", "documents", "chunks", "states", "pending")
    now = cli.json("status")
    assert only(now, *held) == only(status, *held)
    assert [*now["rules"].values()] == [*status["rules"].values()]
    for now, then in zip(*(by_path(it) for it in (cli.json("ls"), listed)), strict=True):
        assert only(now, "path", "chunks", "states") == only(then, "path", "chunks", "states")

    for arguments, then in asked:
        now = cli.json(*arguments)
        assert now["answer"] == then["answer"]
        assert only(now["tokens"], *then["tokens"]) == then["tokens"]
        for source, old in zip(now["sources"], then["sources"], strict=True):
            place = ("id", "path", "line", "metadata", "text")
            assert only(source, *place, "cached") == only(old, *place) | {"cached": True}
            assert source["score"] == pytest.approx(old["score"], abs=1e-3)
        likeliest = dict(now["trace"]["first_logprobs"])
        for token, logprob in then["trace"]["first_logprobs"][:10]:
            assert likeliest[token] == pytest.approx(logprob, abs=1e-3)
    assert contents(cli.store) == before


def test_it_takes_new_text_and_encodes_none_of_the_old_again(cli, recorded):
    (_, status), _, (arguments, then), *_ = recorded
    before = substance(cli.store)
    idle = cli.json("encode")
    assert (idle["tokens"], idle["documents"]["unchanged"]) == (0, status["documents"])
    assert cli.json("status")["format"] == FORMAT
    assert only(substance(cli.store), "chunks", "states") == only(before, "chunks", "states")
    for old in then["sources"]:
        [chunk] = cli.json("show", old["id"])["chunks"]
        assert only(chunk, "text", "cached") == {"text": old["text"], "cached": True}
    assert cli.json(*arguments)["tokens"]["read"] == then["tokens"]["read"]

    write_files(cli.folder, {"docs/new.txt": "Puffins nest on the cliffs."})
    chunks = cli.json("encode")["chunks"]
    assert (chunks["encoded"], chunks["pending"]) == (1, 0)
    assert cli.paths("final", *WORDS)[0] == "long.md"
    assert cli.paths("puffins on the cliffs", *WORDS)[0] == "new.txt"
    cli("rm", "docs/long.md")
    cli("gc")
    cli("check", "--deep")
    assert cli.paths("final", *WORDS) == []


def test_its_keys_words_and_indexes_are_what_would_be_made_now(cli, recorded):
    with Store.reading(cli.store, pytest.fail) as store:
        encoder = Session(store, Overrides()).encoder
        for text, *measured in store.catalog.rows("SELECT text, tokens, state_key FROM texts"):
            assert [*encoder.measure(text)] == measured
        [file] = store.indexes.listed()
        index = FaissIndex(store.indexes.map(file))
        windows, ids = windows_of(next(store.vectors.pages(file.ids)), store.vectors.dimensions())
        assert all(id in index.search(it, 50, None) for it, id in zip(windows, ids, strict=True))
    cli("gc")  # as any writer, it migrates
    held = substance(cli.store)["words"]
    with Store.writing(cli.store, pytest.fail) as store, store.transaction():
        store.words.rebuild()
    assert substance(cli.store)["words"] == held


def by_path(listed):
    return sorted(listed["files"], key=lambda file: file["path"])
