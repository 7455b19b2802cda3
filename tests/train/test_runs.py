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
from statecache.settings import Settings
from statecache.train.gradients import Plain
from statecache.train.lora import adapters
from statecache.train.memory import estimate_memory
from statecache.train.optimiser import Optimiser
from statecache.train.student import Machine, Student

NEW_MODEL = {"d_model": 32, "layers": 3, "head_dim": 16, "d_state": 16, "vocab_size": 400}
BOTH_WEIGHERS = {"weighers__kinds": ["router", "static"], "weighers__gold_loss": 1.0}
KILLED_IN_STEP_4 = """
import os
from statecache.train.optimiser import Optimiser
step = Optimiser.step
Optimiser.step = lambda self, number: os.kill(os.getpid(), 9) if number == 3 else step(self, number)
import statecache.__main__
"""
KILLED_HAND = """
import os
from statecache.train.gradients import Plain
Plain.__call__ = lambda self, batch: os.kill(os.getpid(), 9)
import statecache.__main__
"""


class Notes(Reporter):
    def __init__(self):
        self.text = ""

    def note(self, message):
        self.text += message + "\n"


def test_a_new_model_learns_and_both_statecache_and_transformers_load_it(cli, workshop):
    new, notes = NEW_MODEL | {"lookup_layers": [1]}, Notes()
    result = workshop.train(model=None, new_model=new, steps=12, reporter=notes)
    assert result.validation[1].loss < result.validation[0].loss
    assert re.match(r"memory: about .*\nstep 6 of 12: loss .*, held out .* left\n", notes.text)

    cli.model = workshop.folder / "run"
    cli.encode({"a.txt": "Boat 3 was built in 1903."}, "--codec", "fp32", "--precision", "fp32")
    trace = cli.json("query", "When was it built?", "--trace", "--precision", "fp32")["trace"]
    assert trace["prefix_tokens"]  # the recipe's settings came along
    tokens = trace["prefix_tokens"] + trace["chunk_tokens"][0] + trace["prompt_tokens"]
    best, logprob = trace["first_logprobs"][0]
    assert transformers_logprobs(cli.model, tokens)[-1, best] == pytest.approx(logprob, abs=1e-3)


def test_a_run_that_is_killed_and_then_out_of_time_ends_with_the_very_same_weights(cli, workshop):
    train = ("train", "r.toml", "--model", cli.model, "--threads", "1", "-o", "broken")
    cli(*train, python=("-c", KILLED_IN_STEP_4), exit=-signal.SIGKILL)
    stopped = cli.json(*train, "--max-time", "0s", exit=4)
    assert (stopped["resumed_from"], stopped["steps_left"], stopped["model"]) == (2, 3, None)
    assert workshop.train("broken").resumed_from == 3
    workshop.train("whole")
    whole, resumed = (workshop.trained(name).digest for name in ("whole", "broken"))
    assert whole == resumed != find_model(str(cli.model)).digest


def test_lora_and_weighers_resume_exactly_too(workshop):
    recipe = {"tune": "lora", "accumulate": 2, "steps": 3, **BOTH_WEIGHERS}
    recipe |= {"optimiser__matrices": "adamw", "sources__0__validation_share": 0}
    workshop.train("whole", **recipe)
    workshop.train("broken", max_time_s=0, **recipe)
    workshop.train("broken", **recipe)
    for name in ("model.safetensors", "weigher.safetensors"):
        whole, resumed = (
            (workshop.folder / run / name).read_bytes() for run in ("whole", "broken")
        )
        assert whole == resumed


def test_accumulated_gradients_are_the_mean_over_successive_batches(workshop, monkeypatch):
    stepped = []
    monkeypatch.setattr(Optimiser, "step", lambda self, _: stepped.append(self._named))
    workshop.train(steps=1, accumulate=2, sources__0__validation_share=0)
    objective, _ = workshop.objective()
    batches = workshop.batches(sources__0__validation_share=0)
    Plain(objective)(batches[0])
    Plain(objective)(batches[1])
    for name, parameter in objective.model.named_parameters():
        torch.testing.assert_close(stepped[0][name].grad, parameter.grad / 2)


def test_lora_is_merged_into_the_projections_and_changes_nothing_else(workshop):
    base = find_model(str(workshop.model))
    student = Student(base, workshop.recipe(tune="lora", lora__rank=2), Machine("cpu"))
    for adapter in adapters(student.model).values():
        torch.nn.init.normal_(adapter.up, std=0.01)
    student.write(workshop.folder / "run", {})

    merged = workshop.trained().weights
    changed = [n for n in TINY.tensor_shapes() if not np.array_equal(merged[n], base.weights[n])]
    assert changed == [name for name in TINY.tensor_shapes() if "_proj" in name]
    inputs = torch.arange(20)[None], torch.tensor([20]), student.model.zero_memory(1)
    tuned, loaded, untuned = (
        model(*inputs)[0]
        for model in (
            student.model,
            LanguageModel.load(merged, "cpu"),
            LanguageModel.load(base.weights, "cpu"),
        )
    )
    assert (tuned - loaded).norm() < 0.02 * (tuned - untuned).norm()


def test_weighers_learn_on_a_frozen_model_that_keeps_its_identity(workshop):
    workshop.model = write_tiny_model(workshop.folder / "fp32")
    edit_tensors(workshop.model, lambda t: t.update({k: v * 1.0001 for k, v in t.items()}))
    frozen = {"tune": "weighers", "settings__weighting": "router", **BOTH_WEIGHERS}

    def gold_loss():
        objective, batch = workshop.objective(**frozen)
        losses = objective(batch)
        return (losses.total - losses.answer).item()

    before, digest = gold_loss(), find_model(str(workshop.model)).digest
    workshop.train(steps=20, validate_every=20, optimiser__weigher_rate=0.02, **frozen)
    workshop.model = workshop.folder / "run"
    assert workshop.trained().digest == digest
    assert gold_loss() < 0.9 * before
    assert read_weigher(workshop.model, TINY.d_model).static.any()

    small_pools = {"batches__pool_sizes": [1, 1, 1, 2], "settings__weighting": "retriever"}
    workshop.train("static", **frozen | small_pools | {"weighers__kinds": ["static"]})
    first, second = (read_weigher(workshop.folder / run, TINY.d_model) for run in ("run", "static"))
    np.testing.assert_equal(second.router, first.router)

    workshop.train("tuned", steps=1, settings__weighting="retriever")
    assert read_weigher(workshop.folder / "tuned", TINY.d_model).router is None


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(workshop, monkeypatch):
    workshop.train(max_time_s=0)
    checkpoint = workshop.folder / "run/checkpoint.safetensors"
    good = checkpoint.read_bytes()
    logits = LanguageModel.logits
    monkeypatch.setattr(LanguageModel, "logits", lambda *arguments: logits(*arguments) / 0)
    with pytest.raises(StatecacheError, match="diverged by step 2"):
        workshop.train()
    assert checkpoint.read_bytes() == good


def test_the_memory_estimate_follows_checkpointing_and_lora(workshop):
    def estimate(pool, **overrides):
        recipe = workshop.recipe(batches__pool_sizes=[pool], **overrides)
        student = Student(find_model(recipe.model), recipe, Machine("cpu"))
        return estimate_memory(student, recipe, Settings(**recipe.settings))

    assert estimate(64).activations > 4 * estimate(4).activations
    assert estimate(64, chunks_at_once=1) == estimate(4, chunks_at_once=1)
    assert estimate(4, tune="lora", lora__rank=1).optimiser < estimate(4).optimiser / 20


@pytest.mark.parametrize("path", sorted(REPOSITORY.glob("configs/train/*")), ids=lambda p: p.stem)
def test_a_shipped_recipe_runs_at_toy_size(cli, workshop, tiny_llama, path):
    squad, prose = ((workshop.folder / f"{name}.jsonl").read_text() for name in ("squad", "prose"))
    running_text = "\n".join(json.loads(row)["text"] for row in prose.splitlines())
    hotpot = {"question": "Is it far?", "answer": "yes", "context": [["A", ["It is far."]]]}
    files = {"squad/train.jsonl": squad, "wikitext2/wiki.train.raw": running_text}
    passages = [{"passage_text": "It is far.", "is_selected": 1}]
    files["msmarco/train.json"] = json_lines(
        {"query": "far", "passages": passages, "answers": ["Yes."]}
    )
    files["arc/train.jsonl"] = json_lines({"question": "Far?", "choices": ["a", "b"], "answer": 0})
    files["instructions/a.jsonl"] = json_lines({"instruction": "Say no.", "output": "No."})
    workshop.model = tiny_llama if path.stem.startswith("set-llm") else workshop.model
    write_files(workshop.folder, files | {"hotpotqa/train.jsonl": json_lines(hotpot)})
    if path.stem == "adapt":
        cli.encode({"prose.jsonl": prose})
    toy = {"steps": 1, "accumulate": 1, "sources__0__validation_share": 0}
    assert workshop.train(file=path, settings__chunk_tokens=64, **toy).model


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
def test_bad_input_is_explained(workshop, overrides, phrase):
    with pytest.raises(StatecacheError, match=phrase):
        workshop.train(**overrides)
    assert not (workshop.folder / "run/model.safetensors").exists()


def test_the_output_is_never_a_folder_that_the_run_did_not_make(workshop):
    write_tiny_model(workshop.folder / "theirs")
    with pytest.raises(StatecacheError, match="in use"):
        workshop.train("theirs")
    workshop.train(steps=0)
    with pytest.raises(StatecacheError, match="another recipe"):
        workshop.train(steps=0, seed=5)


def test_a_run_does_not_go_on_from_a_model_that_has_changed(workshop):
    workshop.model = write_tiny_model(workshop.folder / "base")
    workshop.train(max_time_s=0)
    write_tiny_model(workshop.model, seed=1)
    with pytest.raises(StatecacheError, match="model has changed"):
        workshop.train()


def test_a_run_does_not_go_on_from_data_that_has_changed(workshop):
    workshop.train(max_time_s=0)
    with (workshop.folder / "prose.jsonl").open("a") as file:
        file.write(json_lines({"text": "A new passage."}) * 9)
    with pytest.raises(StatecacheError, match="the data or the model has changed"):
        workshop.train()


def test_a_bad_time_limit_is_a_usage_error(cli, workshop):
    train = ("train", "r.toml", "--model", cli.model, "-o", "run")
    assert "like 90s" in cli.fails(*train, "--max-time", "soon", exit=2)


def test_processes_that_share_a_step_train_as_one_does(cli, workshop):
    train = ("train", "r.toml", "--model", cli.model, "--set", "accumulate=2", "--set", "steps=2")
    for threads in ("1", "2"):
        cli(*train, "--threads", threads, "-o", threads)
    base, alone, shared = (
        model.weights["backbone.layers.0.mixer.in_proj.weight"]
        for model in (find_model(str(cli.model)), workshop.trained("1"), workshop.trained("2"))
    )
    assert np.linalg.norm(shared - alone) < 0.02 * np.linalg.norm(alone - base)


def test_a_process_that_dies_stops_the_run_with_a_reason(cli, workshop):
    train = ("train", "r.toml", "--model", cli.model, "--set", "accumulate=2", "--threads", "2")
    assert "process died" in cli(*train, "-o", "run", python=("-c", KILLED_HAND), exit=1).stderr
