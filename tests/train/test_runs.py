"""Whole runs: what they write, how they stop, and how they go on."""

import json
import re
import signal

import numpy as np
import pytest
import torch
from support import REPOSITORY, TINY, edit_tensors, json_lines, transformers_logprobs, write_files
from support import write_model as write_tiny_model

from statecache.engine.nn.model import LanguageModel
from statecache.errors import StatecacheError
from statecache.model.folder import find_model
from statecache.model.weigher import read_weigher
from statecache.progress import Reporter
from statecache.train.optimiser import Optimiser

NEW_MODEL = {"d_model": 32, "layers": 3, "head_dim": 16, "d_state": 16, "vocab_size": 400}
STEPPED_RECIPES = sorted(it for it in REPOSITORY.glob("configs/train/*") if it.stem != "router")
BOTH_WEIGHERS = {"weighers__kinds": ["router", "static"], "weighers__gold_loss": 1.0}
KILLED_IN_STEP_4 = """
import os
from statecache.train.optimiser import Optimiser
step = Optimiser.step
Optimiser.step = lambda self, number: os.kill(os.getpid(), 9) if number == 3 else step(self, number)
import statecache.__main__
"""
KILLED_WORKER = """
import os
from statecache.train.task import Task
Task.backward = lambda self, batch: os.kill(os.getpid(), 9)
import statecache.__main__
"""


class Notes(Reporter):
    def __init__(self):
        self.text = ""

    def note(self, message):
        self.text += message + "\n"


def test_a_new_model_learns_and_both_statecache_and_transformers_load_it(cli, experiment):
    new, notes = NEW_MODEL | {"lookup_layers": [1]}, Notes()
    result = experiment.train(model=None, new_model=new, steps=12, reporter=notes)
    assert result.validation[1].loss < result.validation[0].loss
    assert re.match(r"memory: about .*\nstep 6 of 12: loss .*, held out .* left\n", notes.text)

    cli.model = experiment.folder / "run"
    cli.encode({"a.txt": "Boat 3 was built in 1903."}, "--codec", "fp32", "--precision", "fp32")
    trace = cli.json("query", "When was it built?", "--trace", "--precision", "fp32")["trace"]
    assert trace["prefix_tokens"]  # the recipe's settings came along
    tokens = trace["prefix_tokens"] + trace["chunk_tokens"][0] + trace["prompt_tokens"]
    best, logprob = trace["first_logprobs"][0]
    assert transformers_logprobs(cli.model, tokens)[-1, best] == pytest.approx(logprob, abs=1e-3)


def test_a_run_that_is_killed_and_then_out_of_time_ends_with_the_very_same_weights(cli, experiment):
    train = ("train", "r.toml", "--model", cli.model, "--threads", "1", "-o", "broken")
    cli(*train, python=("-c", KILLED_IN_STEP_4), exit=-signal.SIGKILL)
    stopped = cli.json(*train, "--max-time", "0s", exit=4)
    assert (stopped["resumed_from"], stopped["steps_left"], stopped["model"]) == (2, 3, None)
    assert experiment.train("broken").resumed_from == 3
    experiment.train("whole")
    whole, resumed = (experiment.trained(name).digest for name in ("whole", "broken"))
    assert whole == resumed != find_model(str(cli.model)).digest


def test_lora_and_weighers_resume_exactly_too(experiment):
    recipe = {"tune": "lora", "accumulate": 2, "steps": 3, **BOTH_WEIGHERS}
    recipe |= {"optimiser__matrices": "adamw", "sources__0__validation_share": 0}
    experiment.train("whole", **recipe)
    experiment.train("broken", max_time_s=0, **recipe)
    experiment.train("broken", **recipe)
    for name in ("model.safetensors", "weigher.safetensors"):
        whole, resumed = (
            (experiment.folder / run / name).read_bytes() for run in ("whole", "broken")
        )
        assert whole == resumed


def test_accumulated_gradients_are_the_mean_over_successive_batches(experiment, monkeypatch):
    stepped = []
    monkeypatch.setattr(Optimiser, "step", lambda self, _: stepped.append(self._named))
    experiment.train(steps=1, accumulate=2, sources__0__validation_share=0)
    task, _ = experiment.task()
    task.backward(task.dataset[0])
    task.backward(task.dataset[1])
    for name, parameter in task.model.lm.named_parameters():
        torch.testing.assert_close(stepped[0][name].grad, parameter.grad / 2)


def test_lora_is_merged_into_the_projections_and_changes_nothing_else(experiment):
    base = find_model(str(experiment.model))
    model = experiment.task(tune="lora", lora__rank=2)[0].model
    for name, parameter in model.trainable_parameters().items():
        if name.endswith(".up"):
            torch.nn.init.normal_(parameter, std=0.01)
    model.save(experiment.folder / "run", {})

    merged = experiment.trained().weights
    changed = [n for n in TINY.tensor_shapes() if not np.array_equal(merged[n], base.weights[n])]
    assert changed == [name for name in TINY.tensor_shapes() if "_proj" in name]
    inputs = torch.arange(20)[None], torch.tensor([20]), model.lm.zero_memory(1)
    reloaded = (LanguageModel.load(weights, "cpu") for weights in (merged, base.weights))
    tuned, loaded, untuned = (lm(*inputs)[0] for lm in (model.lm, *reloaded))
    assert (tuned - loaded).norm() < 0.02 * (tuned - untuned).norm()


def test_weighers_learn_on_a_frozen_model_that_keeps_its_identity(experiment):
    experiment.model = write_tiny_model(experiment.folder / "fp32")
    edit_tensors(experiment.model, lambda t: t.update({k: v * 1.0001 for k, v in t.items()}))
    frozen = {"tune": "weighers", "settings__weighting": "router", **BOTH_WEIGHERS}

    def gold_loss():
        task, batch = experiment.task(**frozen)
        total, answer = task.loss(batch)
        return (total - answer).item()

    before, digest = gold_loss(), find_model(str(experiment.model)).digest
    experiment.train(steps=20, validate_every=20, optimiser__weigher_rate=0.02, **frozen)
    experiment.model = experiment.folder / "run"
    assert experiment.trained().digest == digest
    assert gold_loss() < 0.9 * before
    assert read_weigher(experiment.model, TINY.d_model).static.any()

    small_pools = {"batches__pool_sizes": [1, 1, 1, 2], "settings__weighting": "retriever"}
    experiment.train("static", **frozen | small_pools | {"weighers__kinds": ["static"]})
    first, second = (
        read_weigher(experiment.folder / run, TINY.d_model) for run in ("run", "static")
    )
    np.testing.assert_equal(second.router, first.router)

    experiment.train("tuned", steps=1, settings__weighting="retriever")
    assert read_weigher(experiment.folder / "tuned", TINY.d_model).router is None


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(experiment, monkeypatch):
    experiment.train(max_time_s=0)
    checkpoint = experiment.folder / "run/checkpoint.safetensors"
    good = checkpoint.read_bytes()
    logits = LanguageModel.logits
    monkeypatch.setattr(LanguageModel, "logits", lambda *arguments: logits(*arguments) / 0)
    with pytest.raises(StatecacheError, match="diverged by step 2"):
        experiment.train()
    assert checkpoint.read_bytes() == good


def test_the_memory_estimate_follows_checkpointing_and_lora(experiment):
    def estimate(pool, **overrides):
        return experiment.task(batches__pool_sizes=[pool], **overrides)[0].memory()

    assert estimate(64).activations > 4 * estimate(4).activations
    assert estimate(64, chunks_at_once=1) == estimate(4, chunks_at_once=1)
    assert estimate(4, tune="lora", lora__rank=1).optimiser < estimate(4).optimiser / 20


@pytest.mark.parametrize("path", STEPPED_RECIPES, ids=lambda path: path.stem)
def test_a_shipped_recipe_runs_at_toy_size(cli, experiment, tiny_llama, path):
    squad, prose = (
        (experiment.folder / f"{name}.jsonl").read_text() for name in ("squad", "prose")
    )
    running_text = "\n".join(json.loads(row)["text"] for row in prose.splitlines())
    hotpot = {"question": "Is it far?", "answer": "yes", "context": [["A", ["It is far."]]]}
    files = {"squad/train.jsonl": squad, "wikitext2/wiki.train.raw": running_text}
    passages = [{"passage_text": "It is far.", "is_selected": 1}]
    files["msmarco/train.json"] = json_lines(
        {"query": "far", "passages": passages, "answers": ["Yes."]}
    )
    files["arc/train.jsonl"] = json_lines({"question": "Far?", "choices": ["a", "b"], "answer": 0})
    files["instructions/a.jsonl"] = json_lines({"instruction": "Say no.", "output": "No."})
    experiment.model = tiny_llama if path.stem.startswith("set-llm") else experiment.model
    write_files(experiment.folder, files | {"hotpotqa/train.jsonl": json_lines(hotpot)})
    if path.stem == "adapt":
        cli.encode({"prose.jsonl": prose})
    toy = {"steps": 1, "accumulate": 1, "sources__0__validation_share": 0}
    assert experiment.train(file=path, settings__chunk_tokens=64, **toy).model


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        ({"stpes": 1}, "stpes"),
        ({"settings__compse": "soup"}, "did you mean compose"),
        ({"phases": [{"start": 0.5, "weights": [1]}]}, "each source needs a weight"),
        ({"tune": "weighers"}, "needs weighers.kinds"),
        ({"settings__weighting": "router"}, "among weighers.kinds"),
        ({"weighers__kinds": ["static"]}, "would learn nothing"),
        ({"settings__compose": "concat"}, "use objective"),
        ({"sources__0__files": "none*"}, "no text matches"),
        ({"sources": [{"store": "nowhere"}]}, "no store"),
        ({"sources__1__task": "labelled"}, "has no questions"),
        ({"batches__question_tokens": 8}, "no question that fits"),
        ({"settings__unmix": 0.05}, "set span_loss"),
        ({"optimiser__vector_rate": 1e9}, "diverged"),
    ],
    ids=str,
)
def test_bad_input_is_explained(experiment, overrides, phrase):
    with pytest.raises(StatecacheError, match=phrase):
        experiment.train(**overrides)
    assert not (experiment.folder / "run/model.safetensors").exists()


def test_the_output_is_never_a_folder_that_the_run_did_not_make(experiment):
    write_tiny_model(experiment.folder / "theirs")
    with pytest.raises(StatecacheError, match="in use"):
        experiment.train("theirs")
    experiment.train(steps=0)
    with pytest.raises(StatecacheError, match="another recipe"):
        experiment.train(steps=0, seed=5)


def test_a_run_does_not_go_on_from_a_model_that_has_changed(experiment):
    experiment.model = write_tiny_model(experiment.folder / "base")
    experiment.train(max_time_s=0)
    write_tiny_model(experiment.model, seed=1)
    with pytest.raises(StatecacheError, match="model has changed"):
        experiment.train()


def test_a_run_does_not_go_on_from_data_that_has_changed(experiment):
    experiment.train(max_time_s=0)
    with (experiment.folder / "prose.jsonl").open("a") as file:
        file.write(json_lines({"text": "A new passage."}) * 9)
    with pytest.raises(StatecacheError, match="the data or the model has changed"):
        experiment.train()


def test_a_bad_time_limit_is_a_usage_error(cli, experiment):
    train = ("train", "r.toml", "--model", cli.model, "-o", "run")
    assert "like 90s" in cli.fails(*train, "--max-time", "soon", exit=2)


def test_processes_that_share_a_step_train_as_one_does(cli, experiment):
    train = ("train", "r.toml", "--model", cli.model, "--set", "accumulate=2", "--set", "steps=2")
    for threads in ("1", "2"):
        cli(*train, "--threads", threads, "-o", threads)
    base, alone, shared = (
        model.weights["backbone.layers.0.mixer.in_proj.weight"]
        for model in (find_model(str(cli.model)), experiment.trained("1"), experiment.trained("2"))
    )
    assert np.linalg.norm(shared - alone) < 0.02 * np.linalg.norm(alone - base)


def test_a_process_that_dies_stops_the_run_with_a_reason(cli, experiment):
    train = ("train", "r.toml", "--model", cli.model, "--set", "accumulate=2", "--threads", "2")
    assert "process died" in cli(*train, "-o", "run", python=("-c", KILLED_WORKER), exit=1).stderr
