import json
import shutil
import sqlite3
from contextlib import closing

import onnx
import pytest
from support import Cli, json_lines, write_embedder, write_files

from statecache.sample import SAMPLE_CORPUS

FILES = {
    "boats.txt": "The vessel departs from the harbour every morning.",
    "birds.txt": "Puffins feed their chicks on sand eels.",
    "code.txt": 'Use real-time mode AND the "quick_start" script with C++.',
    "chinese.txt": "北京是中国的首都\uff0c有很长的历史。",
    "long.txt": "Granite is a hard grey stone that is cut in quarries. " * 40
    + "To bake bread, knead flour with yeast and water, then put the loaf in a hot oven. " * 8,
}


@pytest.fixture(scope="module")
def stocked(tmp_path_factory, tiny_model, minilm, forker):
    cli = Cli(tmp_path_factory.mktemp("stocked"), tiny_model, forker=forker)
    cli.encode(FILES, "--embedder", minilm, "--chunk-tokens", "4000")
    return cli


def test_meaning_finds_what_words_miss_and_hybrid_adds_the_two(stocked):
    def scores(question, retriever):
        sources = stocked.json("search", question, "--retriever", retriever)["sources"]
        return {source["path"]: source["score"] for source in sources}

    assert scores("ship sailing schedule", "bm25") == {}
    assert stocked.paths("ship sailing schedule")[0] == "boats.txt"
    words, meaning, both = (scores("puffin food", kind) for kind in ("bm25", "dense", "hybrid"))
    assert both == pytest.approx({path: meaning[path] + words.get(path, 0) for path in FILES})


def test_the_end_of_a_chunk_longer_than_the_embedders_window_is_found(stocked):
    [best] = stocked.json("search", "baking a baguette", "--retriever", "dense", "-k", "1")[
        "sources"
    ]
    assert best["text"] == FILES["long.txt"].strip()
    assert best["score"] > 20 * 0.25


@pytest.mark.parametrize(
    ("question", "path"),
    [
        ("real-time?", "code.txt"),
        ('"quick_start', "code.txt"),
        ("mode AND NOT OR NEAR(", "code.txt"),
        ("puffin* ^chicks: -eels", "birds.txt"),
        ("中国的首都是哪里", "chinese.txt"),
    ],
)
def test_no_question_is_query_syntax(stocked, question, path):
    assert stocked.paths(question, "--retriever", "bm25")[0] == path


def test_the_words_that_only_ask_are_not_searched_for_unless_they_are_all_there_is(cli):
    cli.encode({"a.txt": "Who does what, and when?", "b.txt": "The ferry leaves."})
    assert cli.paths("When does the ferry leave?") == ["b.txt"]
    assert cli.paths("who does what") == ["a.txt"]


def test_a_question_without_words_or_without_relevance_is_no_error(stocked):
    assert stocked.paths("* ?", "--retriever", "bm25") == []
    assert "close to the question" in stocked("search", "mortgage interest taxation").stderr
    assert stocked("search", "what do puffins eat").stderr == ""
    assert stocked("search", "mode").stderr == ""  # far in meaning, but the word is there


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("x")])
def test_without_its_index_a_store_gives_the_same_results_and_encode_mends_it(
    stocked, tmp_path, damage
):
    store = shutil.copytree(stocked.store, tmp_path / "copy")
    [index] = store.glob("index-*.faiss")
    damage(index)
    search = ("search", "ship", "--json", "--store", store)
    damaged = stocked(*search)
    stocked("encode", "--store", store)
    [rebuilt] = store.glob("index-*.faiss")
    assert rebuilt.read_bytes() == (stocked.store / index.name).read_bytes()
    mended = stocked(*search)
    assert (mended.stdout, mended.stderr) == (damaged.stdout, "")


def test_another_embedder_is_refused_and_the_same_one_elsewhere_is_not(stocked, minilm, tmp_path):
    copy = shutil.copytree(minilm, tmp_path / "embedder")
    assert stocked.paths("ship", "--embedder", copy)[0] == "boats.txt"
    (copy / "tokenizer.json").write_text(
        (copy / "tokenizer.json").read_text().replace("ship", "shiq")
    )
    stocked.fails("search", "ship", "--embedder", copy, exit=6)
    stocked.fails("encode", "--embedder", "none", exit=6)


def test_chunks_that_lack_their_vectors_are_reported(stocked, tmp_path):
    store = shutil.copytree(stocked.store, tmp_path / "copy")
    with closing(sqlite3.connect(store / "catalog.sqlite")) as connection, connection:
        connection.execute("DELETE FROM vectors WHERE text_id > 3")
    assert (
        "2 chunks can be found only by words" in stocked("search", "ship", "--store", store).stderr
    )


def test_a_chunk_that_lacks_its_vector_is_still_found_by_its_words(cli, tiny_embedder):
    cli.embedder = tiny_embedder
    cli.encode({"a.txt": "Puffins nest.", "b.txt": "Gulls nest.", "c.txt": "The ferry leaves."})
    with closing(sqlite3.connect(cli.store / "catalog.sqlite")) as connection, connection:
        connection.execute("DELETE FROM vectors WHERE text_id = 3")
    assert cli.paths("When does the ferry leave?")[0] == "c.txt"


def test_removed_text_is_not_found_by_meaning(cli, minilm):
    cli.encode({name: FILES[name] for name in ("boats.txt", "birds.txt")}, "--embedder", minilm)
    (cli.folder / "docs/boats.txt").unlink()
    cli("encode")
    assert cli.paths("ship", "--retriever", "dense") == ["birds.txt"]
    assert len(list(cli.store.glob("index-*"))) == 1


def test_a_path_filter_applies_before_the_top_k(cli):
    crowd = json_lines(*({"text": f"ferry ferry {n}"} for n in range(10_000)))
    rare = {f"rare/{n}.txt": f"A long note, number {n}, that names a ferry once." for n in range(3)}
    cli.encode(rare | {"crowd.jsonl": crowd})
    assert cli.paths("ferry") == ["crowd.jsonl"] * 5
    assert sorted(cli.paths("ferry", "--path", "rare/*")) == list(rare)


def test_a_path_filter_applies_to_meaning_too(stocked):
    assert stocked.paths("ship", "--path", "bi*", "-k", "1") == ["birds.txt"]


@pytest.mark.parametrize(
    ("pooling", "best"),
    [({"pooling_mode_cls_token": True}, "first.txt"), ({"pooling_mode": "lasttoken"}, "last.txt")],
)
def test_an_embedder_pools_as_its_folder_says(cli, pooling, best):
    cli.embedder = write_embedder(cli.folder / "embedder", cli.model)
    write_files(cli.embedder, {"1_Pooling/config.json": json.dumps(pooling)})
    cli.encode({"first.txt": "7 sails far", "last.txt": "far off; 9", "most.txt": "(7 and 9)"})
    [found] = cli.json("search", "7 and 9", "--retriever", "dense", "-k", "1")["sources"]
    assert (found["path"], found["score"]) == (best, pytest.approx(20))


def test_an_embedder_is_known_by_the_weights_beside_its_graph_too(cli):
    for seed, name in enumerate(("ours", "other")):
        path = write_embedder(cli.folder / name, cli.model, seed) / "model.onnx"
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.onnx_data")
    cli.embedder = "ours"
    cli.encode({"a.txt": "The ferry leaves."})
    assert cli.paths("ferry", "--retriever", "dense") == ["a.txt"]
    cli.fails("search", "ferry", "--embedder", "other", exit=6)


def test_onnxruntime_is_imported_with_its_telemetry_off(stocked):
    watch = """
import os, sys
def hook(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), file=sys.stderr)
    assert event != "socket.connect"
sys.addaudithook(hook)
import statecache.__main__
"""
    assert stocked("query", "puffins?", "-q", python=("-c", watch)).stderr == "1\n"


@pytest.mark.slow
def test_an_embedder_without_an_onnx_file_agrees_with_its_onnx_twin(cli, minilm):
    pytest.importorskip("sentence_transformers")
    write_files(cli.folder, {"docs/a.md": (SAMPLE_CORPUS / "seabirds.md").read_text()})
    scores = []
    for store, embedder in (("onnx", minilm), ("torch", "sentence-transformers/all-MiniLM-L6-v2")):
        cli.encode({}, "--embedder", embedder, "--store", store)
        scores.append(
            [s["score"] for s in cli.json("search", "birds", "--store", store)["sources"]]
        )
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)
