"""A store that a release has written opens whole, and answers as it did, in every later one."""

import json
from pathlib import Path

import pytest
from support import SMALL_READER, contents, substance, write_files

from statecache.model.folder import ASSETS
from statecache.model.reader import read_reader
from statecache.session import Session
from statecache.settings.overrides import Overrides, own_settings
from statecache.store.catalog import FORMAT
from statecache.store.nearest import open_index, windows_of
from statecache.store.store import Store

STORES = [
    *((1, name) for name in ("mamba2", "granite", "llama", "mamba1")),
    *((2, name) for name in ("mamba2", "granite", "llama", "mamba1", "falcon-h1", "qwen2")),
    *((2, name) for name in ("qwen3", "reader", "packaged")),
]
WORDS = ("--retriever", "bm25")


@pytest.fixture(params=STORES, ids=lambda store: "{}-{}".format(*store))
def recorded(request, thaw, cli, monkeypatch):
    """To the tiny reader of the store `packaged`, the package's is a later release's."""
    monkeypatch.chdir(cli.folder)  # where its base lies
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
            place = {"id", "path", "line", "page", "heading", "metadata", "text"} & old.keys()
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
        files = store.indexes.listed()
        assert bool(files) == bool(store.config().embedder)
        for file in files:
            index = open_index(file, store.indexes.map(file))
            page = next(store.vectors.pages(file.ids))
            windows = zip(*windows_of(page, store.vectors.dimensions()), strict=True)
            assert all(id in index.search(window, 50, None) for window, id in windows)
    cli("gc")  # as any writer, it migrates
    held = substance(cli.store)["words"]
    with Store.writing(cli.store, pytest.fail) as store, store.transaction():
        store.words.rebuild()
    assert substance(cli.store)["words"] == held


def test_it_remembers_how_to_read_its_sources(cli, thaw):
    thaw(2, "granite")
    [chunk] = cli.json("show", "Guide.md")["chunks"]
    assert chunk["heading"].endswith("كِتَاب")
    assert [it["page"] for it in cli.json("show", "fares.pdf")["chunks"]] == [1, 2]

    left_out = dict.fromkeys(("new.log", "new.rst", "forgotten.txt", "passwords.yaml"), "bog: bean")
    changed = {"new.txt": "Маяк".encode("cp1251"), "secrets.yaml": "harbour_gate: marram"}
    write_files(cli.folder / "docs", left_out | changed)
    cli("encode")
    found = [cli.paths(word, *WORDS) for word in ("Маяк", "marram", "bean", "Backup")]
    assert found == [["new.txt"], ["secrets.yaml"], [], []]


def test_an_interrupted_store_is_finished(cli, thaw):
    thaw(2, "interrupted")
    cli("check", "--deep")
    assert cli.json("status")["documents"] == 1
    assert only(cli.json("encode")["chunks"], "total", "encoded") == {"total": 3, "encoded": 3}
    cli("check", "--deep")


def test_a_conversation_is_resumed(cli, thaw):
    thaw(2, "packaged")
    cli.env = {"XDG_DATA_HOME": str(cli.folder / "data")}
    said = cli("chat", "--json", "--remember", "work", stdin="What did I say my server is called?")
    assert "My server is called Orion." in [it["text"] for it in json.loads(said.stdout)["sources"]]
    [listed] = cli.json("chat", "--list")["conversations"]
    assert (listed["name"], listed["turns"]) == ("work", 3)


def test_a_readers_folder_makes_a_new_store_with_its_calibration(cli, thaw):
    (_, then), *_ = thaw(2, "packaged")
    cli.model, cli.env = cli.folder / "reader", {"STATECACHE_STORE": "new"}
    cli.encode({}, "--include", "*.md")
    held = ("codec", "calibration", "chunk_tokens")
    assert only(cli.json("status"), *held) == only(then, *held)
    answer = cli.json("query", "When does the ferry leave?", "--min-confidence=0", "--on-miss=fail")
    assert answer["answer"] in answer["sources"][answer["quote"]["source"]]["text"]


@pytest.mark.parametrize(
    ("folder", "memory", "base"),
    [
        (
            ASSETS / "reader",
            "308ed83b5116974b08bfb2777be2eb1b",
            "/SmolLM2-360M-Instruct@a10cc1512eabd3dde888204e902eca88bddb4951",
        ),
        (
            SMALL_READER,
            "5d4175a80246dfe55094602cb35b7d0b",
            "/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac",
        ),
    ],
    ids=["packaged", "135m"],
)
def test_a_trained_reader_makes_the_states_that_stores_hold(folder, memory, base):
    """With another memory or base, stores keep the old adapter until they are encoded again.

    They keep their prefix and separator in any case, so a new adapter must be trained for those.
    """
    reader, settings = read_reader(Path(folder)), own_settings(Path(folder))
    assert reader.memory_digest == memory
    assert reader.base.endswith(base)
    assert (settings["prefix"], settings["separator"]) == ("<|im_start|>user\n", "\n\n")


def by_path(listed):
    return sorted(listed["files"], key=lambda file: file["path"])
