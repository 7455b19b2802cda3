import re
import signal
from random import Random

import numpy as np
import pytest
import torch
from support import REPOSITORY, TINY, json_lines, log_softmax, transformers_logprobs, write_files

from statecache.codec.packing import pack
from statecache.compose.mixing import compose
from statecache.config import Settings
from statecache.corpus.chunker import sentence_spans
from statecache.engine.nn.engine import TorchEngine
from statecache.measure.datasets import Question
from statecache.model.folder import find_model
from statecache.model.state import zero_state
from statecache.train.batches import Batches
from statecache.train.cloze import Cloze
from statecache.train.muon import orthogonalise
from statecache.train.objective import bptc
from statecache.train.recipe import read_recipe
from statecache.train.sources import load_source

RECIPE = """
steps = 12
validate_every = 4
checkpoint_every = 4
language_loss = 0.1
[settings]
chunk_tokens = 96
prefix = "Notes:"
[[sources]]
files = "squad.jsonl"
validation_share = 0.25
disguise = 0.1
[[sources]]
files = "prose.jsonl"
[batches]
chunks = 6
questions_per_chunk = 2
question_tokens = 64
pool_sizes = [1, 3]
reword = 0.1
unanswerable = 0.1
[optimiser]
matrix_rate = 0.02
embedding_rate = 0.01
vector_rate = 0.01
warmup_steps = 0
"""
NEW_MODEL = """
[new_model]
d_model = 32
layers = 3
head_dim = 16
d_state = 16
vocab_size = 400
lookup_layers = [1]
"""
KILLED_IN_STEP_7 = """
import os
from statecache.train.optimiser import Optimiser
step = Optimiser.step
Optimiser.step = lambda self, number: os.kill(os.getpid(), 9) if number == 6 else step(self, number)
import statecache.__main__
"""


@pytest.fixture
def folder(cli):
    def paragraph(n):
        context = f"Boat {n} was built in {1900 + n}. It sailed to Mull with coal and timber."
        qas = [{"question": f"When was boat {n} built?", "answers": [str(1900 + n)]}]
        return {"title": "Boats", "context": context, "qas": qas}

    prose = (
        {"text": f"The keeper painted {n} doors of the old tower in March."} for n in range(20)
    )
    rows = json_lines(*map(paragraph, range(40)))
    return write_files(
        cli.folder, {"squad.jsonl": rows, "prose.jsonl": json_lines(*prose), "r.toml": RECIPE}
    )


def first_batch(folder, model, **overrides):
    recipe = read_recipe(folder / "r.toml", {"model": "x", "batches.pool_sizes": [3], **overrides})
    sources = [load_source(source, folder)[0] for source in recipe.sources]
    batches = Batches(recipe, model, Settings(**recipe.settings), sources)
    return batches[0], batches.prompts.prefix


def test_a_new_model_learns_and_both_statecache_and_transformers_load_it(cli, folder):
    write_files(folder, {"r.toml": RECIPE + NEW_MODEL})
    result = cli.json("train", "r.toml", "-o", "run", "--threads", "1")
    losses = [validation["loss"] for validation in result["validation"]]
    assert losses[2] < losses[0]

    cli.model = folder / "run"
    cli.encode({"a.txt": "Boat 3 was built in 1903."}, "--codec", "fp32", "--precision", "fp32")
    assert cli.json("status")["chunk_tokens"] == 96
    trace = cli.json("query", "When was it built?", "--trace", "--precision", "fp32")["trace"]
    tokens = trace["prefix_tokens"] + trace["chunk_tokens"][0] + trace["prompt_tokens"]
    best, logprob = trace["first_logprobs"][0]
    assert transformers_logprobs(cli.model, tokens)[-1, best] == pytest.approx(logprob, abs=1e-3)


def test_a_killed_run_resumes_to_the_very_same_weights(cli, folder):
    train = ("train", "r.toml", "--model", cli.model, "--threads", "1", "-o")
    cli(*train, "whole")
    cli(*train, "killed", python=("-c", KILLED_IN_STEP_7), exit=-signal.SIGKILL)
    assert cli.json(*train, "killed")["resumed_from"] == 4
    whole, resumed = (find_model(str(folder / name)).digest for name in ("whole", "killed"))
    assert whole == resumed != find_model(str(cli.model)).digest
    assert "another recipe" in cli.fails(*train, "whole", "--seed", "5", exit=2)


@pytest.mark.parametrize("method", ["picaso-r", "caso", "soup"])
def test_training_reads_answers_as_query_does_and_reaches_back_into_the_chunks(cli, folder, method):
    model = find_model(str(cli.model))
    batch, prefix = first_batch(folder, model)
    engine = TorchEngine(model.weights, "cpu", "fp32", 1)

    [start] = engine.read([prefix], [zero_state(TINY)])
    chunks = [
        row[:n].tolist() for row, n in zip(batch.chunk_tokens, batch.chunk_lengths, strict=True)
    ]
    packed = [pack(state, "fp32") for state in engine.read(chunks, [start] * len(chunks))]
    logprobs = []
    for row, pool, relevance in zip(
        batch.question_tokens, batch.pools.T, batch.relevance.T, strict=True
    ):
        state = compose(method, [packed[at] for at in pool], relevance.numpy(), start)
        logprobs.append(log_softmax(engine.stream(state).feed(row.tolist(), len(row))))
    targets = batch.question_tokens.flatten()[batch.answer_positions + 1]
    served = -np.concatenate(logprobs)[batch.answer_positions, targets]

    loss = bptc(engine.model, batch, prefix, method).answer
    assert loss.item() == pytest.approx(np.average(served, weights=batch.answer_weights), abs=1e-4)

    # With tied embeddings every row has a gradient, so look at where the chunks enter instead.
    inputs = []
    engine.model.backbone.embeddings.register_forward_hook(lambda *hook: inputs.append(hook[2]))
    loss = bptc(engine.model, batch, prefix, method).answer
    [chunk_input] = (tensor for tensor in inputs if tensor.shape[:2] == batch.chunk_tokens.shape)
    assert torch.autograd.grad(loss, chunk_input)[0][:, 0].abs().sum(-1).min() > 0


def test_answers_are_tokens_of_the_gold_chunk_even_in_disguise(cli, folder):
    model = find_model(str(cli.model))
    batch, _ = first_batch(
        folder, model, **{"sources.0.disguise": 1.0, "batches.unanswerable": 0.0}
    )
    width, targets = batch.question_tokens.shape[1], batch.question_tokens.flatten()[1:]
    for question in range(len(batch.question_tokens)):
        positions = batch.answer_positions[batch.answer_positions // width == question]
        answer = model.tokenizer.decode(targets[positions][:-1].tolist())
        assert answer
        assert answer in model.tokenizer.decode(batch.chunk_tokens[question // 2].tolist())
        assert question // 2 in batch.pools[:, question]


def test_made_questions_hide_their_answers_and_ask_in_a_fitting_way():
    text = "The engineer Ada Brown built 14 stone bridges across the Tweed in 1831 for the county."
    cloze = Cloze([Question("Which river floods?", ["the Tweed"])])
    made = [
        (question.lower(), text[start:end])
        for seed in range(30)
        for question, (start, end) in cloze.ask(text, sentence_spans(text), Random(seed))
    ]
    assert all(f" {answer.lower()} " not in question for question, answer in made)
    for answer, asking in {"1831": "when|year", "14": "how many stone", "Ada Brown": "who"}.items():
        questions = [question for question, hidden in made if hidden == answer]
        assert sum(bool(re.search(asking, question)) for question in questions) > len(questions) / 3
    assert any("which river" in question for question, answer in made if answer == "Tweed")


def test_orthogonalising_nears_the_exact_polar_factor():
    matrices = torch.randn(2, 40, 12, generator=torch.Generator().manual_seed(0))
    u, _, v = torch.linalg.svd(matrices, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalise(matrices) - u @ v, 2).max() < 0.35


def test_the_builtin_recipe_describes_the_builtin_model_and_leaves_out_the_reported_data():
    recipe, model = read_recipe(REPOSITORY / "configs/builtin.toml", {}), find_model("builtin")
    assert recipe.settings == model.settings
    for size in ("d_model", "layers", "head_dim", "d_state", "groups", "vocab_size"):
        assert getattr(recipe.new_model, size) == getattr(model.config, size)
    assert not [source for source in recipe.sources if re.search("dev|amazon", source.files)]


@pytest.mark.parametrize(
    ("options", "exit", "phrase"),
    [
        (["--set", "stpes=1"], 2, "stpes"),
        (["--set", "batches.chunks=5"], 2, "must divide"),
        (["--set", "sources.0.files=none*"], 1, "no text matches"),
        (["--set", "sources.0.files=r.toml"], 1, "r.toml:2"),
        (["-o", "."], 2, "in use"),
        (["--set", "optimiser.vector_rate=1e9"], 1, "diverged"),
    ],
)
def test_bad_input_is_explained(cli, folder, options, exit, phrase):
    assert phrase in cli.fails(
        "train", "r.toml", "--model", cli.model, "-o", "run", *options, exit=exit
    )
    assert not (folder / "run" / "model.safetensors").exists()
