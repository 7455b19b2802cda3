"""A reader of random parameters: the shape of its answers, and not their sense."""

import json
import math
import shutil
from typing import get_args

import pytest
from support import (
    BACKENDS,
    Cli,
    calibrate_tiny_reader,
    family,
    flip_a_bit,
    needs_kernels,
    write_files,
    write_model,
    write_tiny_reader,
)

import statecache
from statecache.decode.sentences import split
from statecache.errors import DamagedStoreError
from statecache.ingest.budget import Budget
from statecache.maintain.repair import check, repair
from statecache.model import folder
from statecache.progress import SILENT
from statecache.query.context import Context
from statecache.query.search import Searcher
from statecache.query.states import Misses, StateLoader
from statecache.retrieve.hybrid import Selected
from statecache.session import Session
from statecache.settings import MethodName
from statecache.settings.overrides import Overrides
from statecache.store.store import Store

NOTES = {
    "ferry.md": "# Ferry\n\nThe ferry leaves at dawn. Dogs may not travel on the ferry.",
    "boiler.md": "# Boiler\n\nTo start the boiler, run:\n\n```\nfire --up\n  --slowly\n```\n",
    "birds.txt": "Puffins nest beside the ferry pier. They leave in August.",
}
QUESTION = "When does the ferry leave?"


@pytest.fixture(scope="module")
def stocked(tmp_path_factory, tiny_llama, forker):
    def with_form(form):
        if form not in made:
            home = tmp_path_factory.mktemp(form)
            made[form] = Cli(
                home, write_tiny_reader(home / "m", tiny_llama, form=form), forker=forker
            )
            made[form].encode(NOTES)
        return made[form]

    made = {}
    return with_form


def quoted(answer):
    quote = answer["quote"]
    return answer["sources"][quote["source"]]["text"][quote["start"] : quote["end"]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_span_lies_within_its_sentence_and_only_the_question_is_read(stocked, backend):
    answer = stocked("span").json("query", QUESTION, "--trace", "--backend", backend)
    quote, tokens = answer["quote"], answer["tokens"]
    assert answer["answer"] == quoted(answer) != ""
    assert quote["sentence_start"] <= quote["start"] < quote["end"] <= quote["sentence_end"]
    assert (answer["backend"], tokens["read"]) == (backend, len(answer["trace"]["prompt_tokens"]))
    assert tokens["checked"] > 0
    free = stocked("span").json("query", QUESTION, "--trace", "--backend", backend, "--decode=free")
    assert answer["trace"] == free["trace"]
    assert all(source["cached"] for source in answer["sources"])


@pytest.mark.parametrize("reread", [0, 1, 2, 3])
def test_a_chunk_draws_attention_by_its_relevance_whether_read_or_composed(stocked, reread):
    with Store.reading(stocked("span").store, pytest.fail) as store:
        session = Session(store, Overrides({"reread": reread, "threads": 1}))
        hits = Searcher(session, session.encoder.settings, SILENT).hits("ferry boiler", 3)
        selected = [*map(Selected, hits, (0.1, 0.3, 0.6))]
        states = StateLoader(store, session.encoder, SILENT)
        stream, _ = Context(session.encoder, states, selected, Misses()).open()
    strengths = [math.exp(segment.bias) for segment in stream._segments]
    assert strengths == pytest.approx([1, 1 / 6, 1 / 2, 1])  # the prefix is first


def test_the_quoted_source_is_listed_first_wherever_search_ranked_it(stocked):
    cli, questions = stocked("passage"), ["ferry pier", "ferry boiler", "the dawn puffins leave"]
    answers = [cli.json("query", question, "--weighting", "uniform") for question in questions]
    assert [answer["quote"]["source"] for answer in answers] == [0, 0, 0]
    scores = [[source["score"] for source in answer["sources"]] for answer in answers]
    assert any(own != sorted(own, reverse=True) for own in scores)


def test_yes_or_no_comes_with_a_whole_sentence(stocked):
    answer = stocked("yes-no").json("query", QUESTION)
    text, quote = answer["sources"][answer["quote"]["source"]]["text"], answer["quote"]
    assert answer["answer"] in (f"Yes. {quoted(answer)}", f"No. {quoted(answer)}")
    assert (quote["start"], quote["end"]) in split(text)


def test_a_command_keeps_its_lines_and_its_lead_in(stocked):
    printed = stocked("passage")("query", "How do I start it?", "--path", "boiler.md", "-q").stdout
    assert printed == "To start the boiler, run:\n\n```\nfire --up\n  --slowly\n```\n"


@pytest.mark.parametrize("form", ["passage", "yes-no"])
def test_an_item_is_never_quoted_without_the_lead_in_that_forbids_it(cli, tiny_llama, form):
    cli.model = write_tiny_reader(cli.folder / "m", tiny_llama, form=form)
    items = "".join(f"- run the {n} task{' and a' * 9}\n" for n in range(9))
    cli.encode({"a.md": f"Never do these:\n\n{items}"}, "--chunk-tokens", "400")
    cli.env = {"STATECACHE_MAX_TOKENS": "400", "STATECACHE_TEMPERATURE": "50"}
    answers = [cli.json("query", "Run a task?", "--seed", f"{seed}") for seed in range(4)]
    assert all(quoted(answer).startswith("Never do these:") for answer in answers)
    ends = {answer["quote"]["end"] for answer in answers}
    assert len(ends) > 1 if form == "yes-no" else ends == {len(answers[0]["sources"][0]["text"])}


def test_max_tokens_cuts_a_passage_short(stocked):
    options = ("query", QUESTION, "--path", "birds.txt")
    whole, cut = (stocked("passage").json(*options, *it) for it in ([], ["--max-tokens", "3"]))
    assert cut["answer"] == quoted(cut) != ""
    assert cut["tokens"]["generated"] == 3
    assert cut["answer"] in whole["answer"] != cut["answer"]


def test_an_unsure_span_widens_to_its_passage_before_it_is_declined(stocked):
    def ask(least):
        return stocked("span").json("query", QUESTION, "--min-confidence", f"{least}")

    span = ask(0)
    passage = ask(span["confidence"] * 1.01)
    assert span["answer"] in passage["answer"] != span["answer"]
    declined = ask(passage["confidence"] * 1.01)
    assert (declined["answer"], declined["declined"], declined["quote"]) == ("", True, None)
    assert declined["sources"] == passage["sources"]


@pytest.mark.parametrize("method", get_args(MethodName))
def test_every_method_gives_a_quotation(stocked, method):
    answer = stocked("passage").json("query", QUESTION, "--compose", method)
    assert (answer["answer"], answer["compose"]) == (quoted(answer), method)


def test_one_cached_chunk_answers_as_reading_it_does(cli, tiny_llama):
    cli.model = write_tiny_reader(cli.folder / "m", tiny_llama, form="passage")
    cli.encode(NOTES, "--codec", "fp32", "--precision", "fp32")
    cached, *read = (
        cli.json("query", QUESTION, "-k", "1", "--precision", "fp32", *options)
        for options in ([], ["--compose", "concat"], ["--reread", "1"])
    )
    assert [it["confidence"] for it in read] == pytest.approx([cached["confidence"]] * 2, rel=1e-3)


def test_text_that_is_read_takes_the_same_weights_as_cached_chunks(stocked):
    cli = stocked("passage")

    def weights(*options):
        return {it["id"]: it["weight"] for it in cli.json("query", QUESTION, *options)["sources"]}

    read = weights("--compose", "concat", "--weighting", "retriever")
    assert read == weights() != weights("--compose", "concat", "--weighting", "uniform")


def test_a_long_question_and_named_chunks_are_answered_and_attributed(stocked):
    cli = stocked("passage")
    ids = [source["id"] for source in cli.json("search", QUESTION)["sources"]]
    named = (f"--chunk={id}" for id in ids)
    answer = cli.json("query", f"{QUESTION} " * 30, "--attribute", *named)
    assert answer["answer"] == quoted(answer)
    assert [source["id"] for source in answer["sources"]] == ids
    assert all(source["attribution"]["leave_one_in"] for source in answer["sources"])


@needs_kernels
def test_it_answers_without_torch(stocked):
    code = "import sys, statecache; statecache.open_store().query('pier'); print(*sys.modules)"
    loaded = stocked("span")(python=("-c", code)).stdout.split()
    assert "statecache.engine.hybrid" in loaded
    assert "torch" not in loaded


def test_a_snapshot_with_its_models_needs_no_base(cli, tiny_llama):
    base = shutil.copytree(tiny_llama, cli.folder / "base")
    cli.model = write_tiny_reader(cli.folder / "m", base)
    cli.encode(NOTES)
    before = cli.json("query", QUESTION)
    cli("snapshot", "copy", "--with-models")
    for gone in (base, cli.model):
        shutil.rmtree(gone)
    after = cli.json("query", QUESTION, "--store", "copy")
    assert (after["answer"], after["confidence"]) == (before["answer"], before["confidence"])


def test_an_upgrade_brings_a_new_adapter_but_never_new_states(tmp_path, tiny_llama, monkeypatch):
    def release(base=tiny_llama, calibration=0, **options):
        calibrate_tiny_reader(write_tiny_reader(tmp_path / "reader", base, **options), calibration)

    def encoded(files, **options):
        docs = write_files(tmp_path / "docs", files)
        return statecache.encode(docs, tmp_path / "store", model="reader", **options).chunks.encoded

    def answer():
        with statecache.open_store(tmp_path / "store") as cache:
            return cache.query(QUESTION, path="ferry.md", on_miss="fail").answer

    monkeypatch.setattr(folder, "ASSETS", tmp_path)
    release(form="passage")
    encoded(NOTES, embedder="none")
    first = answer()
    release(form="yes-no", calibration=1)
    second = answer()
    assert second.startswith(("Yes. ", "No. "))
    release(form="yes-no", seed=1)  # with another memory
    assert answer() == first

    release(form="yes-no", calibration=1)
    assert encoded({"a.txt": "Kelp."}, rebuild=True) == 1  # and the store takes a new copy
    release(write_model(tmp_path / "larger", family("llama", hidden_size=48)), form="passage")
    assert (encoded({"b.txt": "Sand."}), answer()) == (1, second)

    store, [copy] = tmp_path / "store", (tmp_path / "store/models").iterdir()
    assert statecache.encode(store=store, rebuild=True).chunks.encoded == 0  # it has another base
    assert statecache.encode(store=store, rebuild=True, codec="int8").chunks.encoded > 0
    assert ([*copy.parent.iterdir()], check(store, SILENT, deep=True).ok) == ([copy], True)
    assert encoded({}, rebuild=True) == len(NOTES) + 2
    assert not copy.exists()


def test_a_reader_that_the_package_no_longer_has_is_repaired_from_a_folder(
    cli, tiny_llama, monkeypatch
):
    earlier = write_tiny_reader(cli.folder / "earlier/reader", tiny_llama)
    write_tiny_reader(cli.folder / "later/reader", tiny_llama, seed=1)
    monkeypatch.setattr(folder, "ASSETS", earlier.parent)
    docs = write_files(cli.folder / "docs", NOTES)
    statecache.encode(docs, cli.store, model="reader", embedder="none")
    flip_a_bit(*cli.store.glob("models/*/reader.safetensors"))
    monkeypatch.setattr(folder, "ASSETS", cli.folder / "later")
    with pytest.raises(DamagedStoreError, match="name the original with --model"):
        repair(cli.store, Overrides(), Budget(), SILENT)
    assert cli.json("repair", "--model", earlier)["encoded"] == 0
    cli("check", "--deep")


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [({"kv_heads": [1, 9]}, "does not fit"), ({"d_state": "4"}, "does not describe a reader")],
)
def test_a_wrong_description_is_refused(cli, tiny_llama, changes, complaint):
    path = write_tiny_reader(cli.folder / "m", tiny_llama) / "reader.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    write_files(cli.folder / "docs", NOTES)
    assert complaint in cli.fails("encode", "docs", "--model", "m", "--embedder", "none", exit=1)
