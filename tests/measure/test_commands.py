"""`eval`, `bench`, `doctor` and `demo`."""

import gzip
import json
import shutil

import pytest
from support import json_lines, write_files, write_model

from statecache.measure.metrics import exact_match, f1

PARAGRAPHS = [
    ("Ferry", "ferry?", ["ferry", "a boat"]),
    ("Puffin", "puffin?", ["puffin chick"]),
    ("Granite", "basalt?", ["Granite"]),
]


def test_squads_scores():
    assert exact_match("The  Tweed.", ["Clyde", "tweed"]) == 1
    assert exact_match("Tweed river", ["tweed"]) == 0
    assert f1("red red boat", ["a red ferry boat at sea", "tram"]) == pytest.approx(0.5)
    assert f1("", ["boat"]) == 0


@pytest.mark.parametrize("official", [True, False])
def test_eval_scores_a_set_whose_answers_are_forced(cli, official):
    def paragraph(context, question, answers):
        placed = [{"text": text, "answer_start": 0} for text in answers]
        return {
            "context": context,
            "qas": [{"question": question, "answers": placed if official else answers}],
        }

    rows = [paragraph(*row) for row in PARAGRAPHS]
    if official:
        write_files(
            cli.folder, {"dev-v1.1.json": json.dumps({"data": [{"paragraphs": rows}]}, indent=1)}
        )
    else:
        write_files(cli.folder, {"squad/dev.jsonl.gz": gzip.compress(json_lines(*rows).encode())})
    options = ("--model", cli.model, "--embedder", "none", "--compose", "soup,concat", "-k", "1,2")
    result = cli.json(
        "eval", "squad", "--data", ".", *options, "--weighting", "retriever", "-o", "out"
    )

    assert [(row["compose"], row["k"]) for row in result["rows"]] == [
        *[("soup", 1), ("soup", 2), ("concat", 1), ("concat", 2)]
    ]
    for row in result["rows"]:  # right; half right; nothing retrieved
        scores = (row["exact_match"], row["f1"], row["recall"])
        assert scores == pytest.approx((100 / 3, (100 + 200 / 3) / 3, 200 / 3))
    assert json.loads((cli.folder / "out/squad.json").read_text()) == result
    assert not cli.store.exists()


def test_eval_names_what_is_wrong_with_its_data(cli):
    write_files(cli.folder, {"bad.jsonl": '{"context": "a"}\n{"context": 1}\n'})
    assert "bad.jsonl:2" in cli.fails("eval", "squad", "--data", "bad.jsonl", exit=1)
    assert "dev-v1.1.json" in cli.fails("eval", "squad", "--data", ".", exit=1)
    assert "stew" in cli.fails("eval", "squad", "--data", ".", "--compose", "soup,stew", exit=2)


@pytest.mark.slow
def test_the_builtin_model_answers_squad_from_its_states(cli, public_data, minilm):
    options = ("--data", public_data, "--limit", "1000", "--compose", "picaso-r,none")
    process = cli.start("eval", "squad", *options, "--json")
    composed, without = json.loads(process.communicate()[0])["rows"]
    assert composed["f1"] > max(24, 2 * without["f1"])


def test_bench_reports_each_measurement_and_their_ratio(cli):
    result = cli.json("bench", "--model", cli.model, "--embedder", "none", "--repeats", "2")
    samples = [value for value in result.values() if isinstance(value, dict)]
    assert len(samples) == 4
    assert all(0 < sample["least"] <= sample["median"] <= sample["most"] for sample in samples)
    medians = result["concat_first_token_ms"]["median"], result["first_token_ms"]["median"]
    assert result["speedup"] == medians[0] / medians[1]
    assert "mamba2-130m" in cli.fails("bench", "--shape", "huge", exit=2)


@pytest.mark.slow
def test_bench_runs_on_random_weights_of_a_published_shape(cli):
    assert "130m" in cli("bench", "--shape", "130m", "--embedder", "none", "--repeats", "1").stdout


def test_doctor_passes_a_sound_model_and_fails_a_missing_or_broken_one(cli):
    assert cli.json("doctor", "--threads", "1")["threads"] == 1
    cli.model = write_model(cli.folder / "model")
    cli.encode({"a.txt": "The ferry leaves."})
    assert str(cli.model) in cli("doctor").stdout
    (cli.model / "model.safetensors").write_text("truncated")
    assert "damaged" in cli("doctor", "-q", exit=1).stdout
    shutil.rmtree(cli.model)
    failed = [check["name"] for check in cli.json("doctor", exit=1)["checks"] if not check["ok"]]
    assert failed == ["model"]


def test_the_demo_answers_live_with_or_without_its_embedder(cli):
    cli.env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(cli.folder / "none")}
    result = cli("demo", "--json")
    assert "goes on with BM25" in result.stderr
    answers = json.loads(result.stdout)["answers"]
    assert all(answer["tokens"]["reused"] > answer["tokens"]["read"] for answer in answers)
    expected = ["95 minutes", "wind turbine", "14,000", "Tasmania", "June"]
    assert sum(text in a["answer"] for text, a in zip(expected, answers, strict=True)) >= 4
    assert list(cli.folder.iterdir()) == []
    assert cli("demo", "--model", cli.model, "-q").stdout != cli("demo", "-q").stdout
