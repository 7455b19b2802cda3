"""Training a reader from a transformer, at toy size."""

import json
import math

import numpy as np
import pytest
import torch
from support import (
    REPOSITORY,
    family,
    json_lines,
    needs_kernels,
    write_files,
    write_model,
    write_tiny_reader,
)

from statecache.decode.confidence import Evidence, sigmoid
from statecache.engine.nn.model import LanguageModel
from statecache.model.folder import find_model
from statecache.model.weigher import Weigher, read_weigher, write_weigher
from statecache.progress import SILENT
from statecache.query.query import Answerer
from statecache.session import Session
from statecache.settings.overrides import Overrides
from statecache.store.store import Store
from statecache.train.reader.calibrate import fit
from statecache.train.reader.corpus import load_corpora
from statecache.train.reader.dataset import Batch
from statecache.train.reader.task import ReaderTask
from statecache.train.recipe import ReaderSource, read_recipe
from statecache.train.task import TrainingArguments

RECIPE = """
objective = "reader"
steps = 40
held_out = ["south"]
pool_sizes = [3]
accumulate = 1
validate_every = 2
[settings]
chunk_tokens = 96
prefix = "<s>Notes:"
stop = ""
embedder = "none"
k = 3
[conversion]
steps = 2
kv_heads = 2
d_state = 4
rank = 2
sources = [{ files = "squad.jsonl", questions = 2 }]
[[sources]]
manuals = "manuals/*"
questions = 4
quotations = 2
[optimiser]
matrices = "adamw"
matrix_rate = 0.02
vector_rate = 0.02
warmup_steps = 0
"""
PORTS = {"north": ("Mull", "Oban", "Leith", "Wick"), "south": ("Ayr", "Troon", "Dover")}


def labelled(port):
    def row(question, text=None, **labels):
        passages = [{"file": f"{port}.md", "text": text}] if text else []
        return {"question": question, "passages": passages, **labels}

    return [
        row(f"When does the {port} boat leave?", "The boat leaves at dawn.", answer="dawn"),
        row(f"May dogs travel from {port}?", "Dogs may not travel.", answer="no"),
        row(f"How do I book at {port}?", "To book, call the pier.", must=[["call the pier"]]),
        row(f"Who built {port}?"),
    ]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    text = "The boat leaves at dawn. Dogs may not\ntravel. To book, call the pier."
    files = {"r.toml": RECIPE}
    for name, ports in PORTS.items():
        files |= {f"manuals/{name}/docs/{port}.md": f"# {port}\n\n{text}" for port in ports}
        rows = (row for port in ports for row in labelled(port))
        files[f"manuals/{name}/questions.jsonl"] = json_lines(*rows)
    asked = [{"question": "When does it leave?", "answers": ["dawn"], "answer_start": 19}]
    paragraphs = ({"title": port, "context": text, "qas": asked} for port in PORTS["north"])
    return write_files(
        tmp_path_factory.mktemp("data"), files | {"squad.jsonl": json_lines(*paragraphs)}
    )


def task_for(data, model, overrides=None):
    recipe = read_recipe(data / "r.toml", {"model": str(model), **(overrides or {})})
    return ReaderTask(recipe, find_model(str(model)), TrainingArguments(data))


def test_a_transformer_becomes_a_reader_that_points_and_is_calibrated(cli, data, tiny_llama):
    command = ["train", data / "r.toml", "--data", data, "--threads", "1"]
    result = cli.json(*command, "--model", tiny_llama, "-o", "out")
    first, *_, last = (scores["loss"] for scores in result["validation"])
    assert last < first - 0.2
    described = json.loads((cli.folder / "out" / "reader.json").read_text())
    assert len(described["kv_heads"]) == len(described["state_heads"]) == 2
    assert described["confidence"]
    assert all({*it} == {"bias", *Evidence._fields} for it in described["confidence"].values())

    cli("encode", data / "manuals/south/docs", "--model", "out", "--embedder", "none")
    write_weigher(cli.folder / "out", Weigher(static=np.ones(32, np.float32)))
    cli(*command, "--model", "out", "-o", "better", "--set", "steps=2")
    assert read_weigher(cli.folder / "better", 32).static.all()  # nor a new weigher
    before, after = (cli.json("query", "Dogs at Ayr?", "--model", it) for it in ("out", "better"))
    assert all(source["cached"] for source in after["sources"])  # a new adapter needs no new states
    assert after["confidence"] != before["confidence"]


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_the_same_recipe_converts_another_family(cli, data, name):
    base = write_model(cli.folder / name, family(name))
    options = "--data", data, "--threads", "1", "--set", "steps=2"
    cli("train", data / "r.toml", *options, "--model", base, "-o", "out")
    assert find_model(str(cli.folder / "out")).config.hybrid.d_state == 4
    cli("encode", data / "manuals/south/docs", "--model", "out", "--embedder", "none")
    answer = cli.json("query", "Dogs at Ayr?", "--min-confidence", "0")
    assert answer["answer"]
    assert all(source["cached"] for source in answer["sources"])


def test_a_model_with_recurrent_layers_is_not_converted(cli, data):
    base = write_model(cli.folder / "base", family("falcon-h1"))
    options = "--data", data, "--model", base, "-o", "out"
    assert "needs a transformer" in cli.fails("train", data / "r.toml", *options, exit=2)


@needs_kernels
@pytest.mark.parametrize(
    ("name", "changes", "compose"),
    [
        ("llama", {}, "picaso-r"),
        ("llama", {}, "concat"),
        ("qwen2", {}, "picaso-r"),
        ("qwen3", {}, "soup"),
        ("granite", {"layer_types": ["attention"] * 3}, "picaso-r"),
    ],
)
def test_the_trainer_computes_what_query_does(tmp_path, data, name, changes, compose):
    base = write_model(tmp_path / "base", family(name, **changes))
    model = write_tiny_reader(tmp_path / "reader", base, form="passage")
    task = task_for(data, model, {"settings.compose": compose, "settings.precision": "fp32"})
    examples = task.validation_batches[0].examples[:3]  # each has its evidence in one sentence
    with torch.no_grad():
        losses = task.objective(Batch(examples, 2, 1, 0)).reported
        residual, served = torch.randn(2, 32), LanguageModel.load(task.model.base.weights, "cpu")
        torch.testing.assert_close(task.model.network.logits(residual), served.logits(residual))

    overrides = Overrides({"k": 3, "precision": "fp32", "compose": compose})
    with (
        Store.reading(examples[0].corpus.store, print) as store,
        pytest.MonkeyPatch.context() as it,
    ):
        it.setattr("statecache.decode.pointing.MAX_CANDIDATES", 99)
        it.setattr("statecache.decode.pointing.CANDIDATE_THRESHOLD", math.inf)
        answerer = Answerer(Session(store, overrides), SILENT)
        for example, loss in zip(examples, losses, strict=True):
            [(chunk, number)], corpus = example.evidence, example.corpus
            [found] = (
                each.evidence.sentence
                for each in answerer.proposals(example.question.row.question)
                if each.candidate.selected.hit.chunk.id == corpus.chunks[chunk].id
                if each.candidate.sentence == corpus.sentences[chunk].spans[number]
            )
            assert found == pytest.approx(-loss.item(), abs=1e-3)


def test_yes_or_no_and_dialogue_data_sets_get_their_evidence(tmp_path, tiny_llama):
    text = "The boat leaves at dawn. Dogs may not travel."
    earlier = [{"question": "When does it leave?", "answer": "at dawn"}]
    turn = {"answers": ["Dogs may not travel."], "answer_start": 25, "history": earlier}
    rows = [
        {"question": "may dogs travel", "answers": ["no"], "paragraphs": [{"text": text}]},
        {"context": text, "qas": [turn | {"question": it} for it in ("And dogs?", "Thanks.")]},
    ]
    write_files(tmp_path, {"rows.jsonl": json_lines(*rows)})
    model = find_model(str(write_tiny_reader(tmp_path / "m", tiny_llama)))
    source = ReaderSource(files="rows.jsonl", form="passage")
    settings = Overrides({"embedder": "none"}).resolve(model.settings)
    [corpus] = load_corpora(source, tmp_path, model, settings, SILENT)
    found = [(it.row.form, it.evidence, len(it.row.history)) for it in corpus.questions]
    assert found == [("yes-no", [(0, 1)], 0), ("passage", [(0, 1)], 1)]


def test_a_question_on_several_paragraphs_points_at_the_one_with_its_answer(tmp_path, tiny_llama):
    texts = {"Iona lies off Mull.": True, "Ayr is far.": False, "Wick is cold.": False}
    texts["Mull is large. Its boat leaves at dawn."] = True
    paragraphs = [{"text": text, "gold": is_gold} for text, is_gold in texts.items()]
    row = {"question": "When is Iona's boat?", "answers": ["dawn"], "paragraphs": paragraphs}
    write_files(tmp_path, {"rows.jsonl": json_lines(row)})
    model = find_model(str(write_tiny_reader(tmp_path / "m", tiny_llama)))
    source = ReaderSource(files="rows.jsonl", distractors=1)
    settings = Overrides({"embedder": "none"}).resolve(model.settings)
    [corpus] = load_corpora(source, tmp_path, model, settings, SILENT)
    assert [chunk.text[:4] for chunk in corpus.chunks] == ["Iona", "Mull", "Ayr "]
    assert [question.evidence for question in corpus.questions] == [[(1, 1)]]


@pytest.mark.parametrize("trains_memory", [False, True], ids=["bp2c", "bptc"])
def test_picasos_task_lowers_the_loss_and_only_bptc_changes_the_states(
    cli, tiny_llama, trains_memory
):
    text = "\n".join(
        f"Ship {n} left the bay at dawn with tea , and ship {n} came home at dusk with salt"
        for n in range(6)
    )
    files = {"wikipedia.jsonl": json_lines({"text": text}), "wiki.test.raw": text}
    reader = write_tiny_reader(write_files(cli.folder, files) / "reader", tiny_llama)
    recipe = REPOSITORY / "configs/reader/picaso.toml"
    changes = {"trains_memory": str(trains_memory).lower(), "steps": 6, "pool_sizes": [2]}
    changes |= {"sources.0.files": '"wikipedia.jsonl"', "settings.embedder": '"none"'}
    changes |= {"settings.retriever": '"bm25"', "optimiser.matrix_rate": 0.02}
    options = [word for key, value in changes.items() for word in ("--set", f"{key}={value}")]
    cli("train", recipe, "--model", reader, "-o", "tuned", "--threads", "1", *options)

    tuned = cli.folder / "tuned"
    assert (find_model(str(tuned)).digest != find_model(str(reader)).digest) == trains_memory
    table = ["--data", "wiki.test.raw", "--embedder", "none", "--retriever", "bm25", "-k", "2"]
    table += ["--compose", "picaso-r", "--set", "prefix=<s>Notes:"]
    rows = cli.json("eval", "wikitext", *table, "--model", f"{reader},{tuned}")["rows"]
    assert rows[1]["difference"]["high"] < 0


def test_a_passage_is_not_continued_from_its_own_halves(tmp_path, tiny_llama):
    lines = [f"ship {n} " * 4 + f"boat {n} ship " * 3 for n in range(3)]
    write_files(tmp_path, {"rows.jsonl": json_lines({"text": "\n".join(lines)})})
    model = find_model(str(write_tiny_reader(tmp_path / "m", tiny_llama)))
    source = ReaderSource(files="rows.jsonl", form="continuation")
    settings = Overrides({"embedder": "none"}).resolve(model.settings)
    [corpus] = load_corpora(source, tmp_path, model, settings, SILENT)
    found = [{chunk // 2 for chunk, _ in question.hits} for question in corpus.questions]
    assert found == [{1, 2}, {0, 2}, {0, 1}]


@pytest.mark.parametrize(("kv_heads", "d_state"), [(2, 0), (4, 4)], ids=["no states", "all heads"])
def test_the_ablations_are_readers_too(cli, data, tiny_llama, kv_heads, d_state):
    options = ["--set", f"conversion.kv_heads={kv_heads}", "--set", f"conversion.d_state={d_state}"]
    options += ["--data", data, "--threads", "1", "--set", "steps=2"]
    cli("train", data / "r.toml", *options, "--model", tiny_llama, "-o", "out")
    hybrid = find_model(str(cli.folder / "out")).config.hybrid
    assert (len(hybrid.kv_heads), hybrid.state_heads) == (kv_heads, ())
    cli("encode", data / "manuals/south/docs", "--model", "out", "--embedder", "none")
    assert cli.json("query", "Dogs at Ayr?", "--min-confidence", "0")["answer"]


def test_held_out_manuals_are_in_no_batch(tmp_path, data, tiny_llama):
    batches = task_for(data, write_tiny_reader(tmp_path, tiny_llama)).dataset
    assert {it.corpus.name for number in range(40) for it in batches[number].examples} == {"north"}


def test_the_fitted_confidence_is_the_chance_of_being_right():
    rng = np.random.default_rng(0)
    evidence = [Evidence(*row) for row in rng.normal(1, 2, (4000, len(Evidence._fields)))]
    chances = np.array([sigmoid(it.supported - 0.5 * it.unknown + 0.3) for it in evidence])
    weights = fit(evidence, rng.random(len(chances)) < chances)
    found = np.array([sigmoid(it.log_odds(weights)) for it in evidence])
    assert np.abs(found - chances).mean() < 0.03


def test_the_shipped_recipe_holds_out_manuals_that_have_questions():
    folder = REPOSITORY / "configs" / "reader"
    recipe = read_recipe(folder / "recipe.toml", {})
    assert {*recipe.held_out} < {path.stem for path in (folder / "questions").iterdir()}
    assert not any(name in str(recipe.conversion) for name in recipe.held_out)


@pytest.mark.parametrize(
    ("assignment", "complaint"),
    [
        ("conversion.kv_heads=9", "lower conversion.kv_heads"),
        ('conversion.sources.0.files="none.jsonl"', "nothing matches none.jsonl"),
        ('settings.prefix=""', "needs a prefix"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(cli, data, tiny_llama, assignment, complaint):
    options = ["--data", data, "--model", tiny_llama, "-o", "out", "--set", assignment]
    assert complaint in cli("train", data / "r.toml", *options, exit=None).stderr
