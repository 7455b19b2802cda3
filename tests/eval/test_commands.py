"""`bench`, `doctor` and `demo`."""

import json
import shutil

import pytest
from support import write_model

from statecache.eval.scale import COMMON_WORDS, recall_by_words
from statecache.settings import BUILTIN, Settings
from statecache.store.store import Store


def test_bench_reports_each_measurement_and_their_ratio(cli):
    result = cli.json("bench", "--model", cli.model, "--embedder", "none", "--repeats", "2")
    samples = [value for value in result.values() if isinstance(value, dict)]
    assert len(samples) == 4
    assert all(0 < sample["least"] <= sample["median"] <= sample["most"] for sample in samples)
    medians = result["concat_first_token_ms"]["median"], result["first_token_ms"]["median"]
    assert result["speedup"] == medians[0] / medians[1]
    assert "mamba2-130m" in cli.fails("bench", "--shape", "huge", exit=2)


def test_bench_scale_says_what_is_synthetic_and_times_whole_commands(cli, tiny_embedder):
    tiny = ("--model", cli.model, "--embedder", tiny_embedder, "--codec", "int8", "--repeats", "1")
    sizes = ("--size", "1200", "--size", "60", "--real", "9")
    result = cli.json("bench", "scale", *tiny, *sizes, "--keep", "kept")
    small, large = result["sizes"]
    assert [(size["chunks"], size["made_up"]) for size in (small, large)] == [
        (62, 51),
        (1202, 1191),
    ]
    assert (large["recall_by_meaning"], large["recall_by_words"]) == (1, 1)
    for name, timed in large["commands"].items():
        seconds = timed["seconds"]["median"], small["commands"][name]["seconds"]["median"]
        assert timed["ratio"]["median"] == seconds[0] / seconds[1]
    assert large["full"]["bytes"] > large["bytes"] > small["bytes"]
    assert large["full"]["tokens"] > 10 * small["full"]["tokens"]
    query = ("query", "--store", "kept/store-1200", "--on-miss", "fail", COMMON_WORDS)
    assert all(source["cached"] for source in cli.json(*query)["sources"])
    assert "need `bench scale`" in cli.fails("bench", "--size", "9", exit=2)


def test_recall_by_words_passes_over_questions_that_match_nothing(cli):
    cli.encode({"a.txt": "The ferry leaves."})
    with Store.reading(cli.store, print) as store:
        assert recall_by_words(store, ["???", "ferry?"]) == 1
        assert recall_by_words(store, ["puffin?"]) == 1


@pytest.mark.slow
def test_bench_runs_on_random_weights_of_a_published_shape(cli):
    cli.env = {"XDG_CACHE_HOME": str(cli.folder / "cache")}
    assert "130m" in cli("bench", "--shape", "130m", "--embedder", "none", "--repeats", "1").stdout
    assert list((cli.folder / "cache/statecache/packed").iterdir()) == []


def test_doctor_passes_a_sound_model_and_fails_a_missing_or_broken_one(cli):
    assert cli.json("doctor", "--model", "builtin", "--threads", "1")["threads"] == 1
    cli.model = write_model(cli.folder / "model")
    cli.encode({"a.txt": "The ferry leaves."})
    assert str(cli.model) in cli("doctor").stdout
    (cli.model / "model.safetensors").write_text("truncated")
    assert "damaged" in cli("doctor", "-q", exit=1).stdout
    shutil.rmtree(cli.model)
    failed = [check["name"] for check in cli.json("doctor", exit=1)["checks"] if not check["ok"]]
    assert failed == ["model"]


def test_the_demo_says_so_when_it_has_to_do_without_downloads(cli):
    cli.env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(cli.folder / "none")}
    cli.env["STATECACHE_MIN_CONFIDENCE"] = "0"
    result = cli("demo", "--json")
    assert "goes on with BM25" in result.stderr
    is_downloaded = Settings().model != BUILTIN
    assert ("goes on with the much weaker builtin model" in result.stderr) == is_downloaded
    answers = json.loads(result.stdout)["answers"]
    assert all(answer["tokens"]["reused"] > answer["tokens"]["read"] for answer in answers)
    fact, how_to, no, _ = (answer["sources"][0]["text"] for answer in answers)
    assert ("7410" in fact, "--only" in how_to, "may not use the lathe" in no) == (True,) * 3
    assert all(answer["answer"] for answer in answers)
    assert list(cli.folder.iterdir()) == []
    assert cli("demo", "--model", cli.model, "-q").stdout != cli("demo", "-q").stdout
    assert "--model builtin" in cli.fails("demo", "--model", "lab/absent", exit=1)
