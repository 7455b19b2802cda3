"""What only a GPU can show. On one, test_mamba_ssm.py and test_on_device.py use it too."""

import json

import numpy as np
import pytest
import torch
from support import TINY, json_lines, log_softmax, random_state, random_tokens, write_files

from statecache.engine.nn.engine import BATCH_LIMITS, TorchEngine
from statecache.engine.plan import open_engine, plan_engine
from statecache.model.folder import find_model
from statecache.settings import Settings

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

needs_mamba_ssm = pytest.mark.skipif(
    plan_engine(Settings()).backend != "mamba-ssm", reason="mamba-ssm cannot run"
)
BACKENDS = ["reference", pytest.param("mamba-ssm", marks=needs_mamba_ssm)]


@pytest.fixture
def weights(tiny_model):
    return find_model(str(tiny_model)).weights


def on_gpu(weights, backend, precision="fp32"):
    engine = open_engine(weights, Settings(device="cuda", backend=backend, precision=precision))
    assert engine.backend == backend
    return engine


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.02), ("bf16", 0.2)])
def test_the_gpu_agrees_with_the_cpu(weights, backend, precision, tolerance):
    batch, start = [random_tokens(length) for length in (1, 63, 600)], random_state(TINY)
    results = []
    for engine in (TorchEngine(weights, "cpu", "fp32", 1), on_gpu(weights, backend, precision)):
        streams = [engine.stream(state) for state in engine.read(batch, [start] * 3)]
        results.append([log_softmax(s.feed(t)) for s in streams for t in ([5, 6, 7], [8])])
    np.testing.assert_allclose(*results, atol=tolerance)


@needs_mamba_ssm
def test_a_graph_replays_other_tokens_and_lengths(weights):
    engine, reference = on_gpu(weights, "mamba-ssm"), TorchEngine(weights, "cpu", "fp32", 1)
    streams = [each.stream(random_state(TINY)) for each in (engine, reference)]
    for seed, length in enumerate([30, 1, 7, 1, 32, 1, 2]):
        tokens = random_tokens(length, seed)
        np.testing.assert_allclose(*(s.feed(tokens, length) for s in streams), atol=0.02)
    assert engine.graph_runner.graphs.keys() == {1, 32}


@pytest.mark.parametrize("backend", BACKENDS)
def test_encoding_survives_a_real_lack_of_memory(weights, backend, monkeypatch):
    engine, start = on_gpu(weights, backend), random_state(TINY)
    chunks = [random_tokens(512, seed) for seed in range(600)]
    monkeypatch.setitem(BATCH_LIMITS, "cuda", (2**20, 2**30))  # a batch needs hundreds of MB
    expected = [reading.summary for reading in engine.encode(chunks, start, "int8")]
    failures = torch.cuda.memory_stats()["num_ooms"]

    torch.cuda.empty_cache()
    allowed_bytes = torch.cuda.memory_reserved() + 64 * 2**20
    torch.cuda.set_per_process_memory_fraction(allowed_bytes / torch.cuda.mem_get_info()[1])
    try:
        summaries = [reading.summary for reading in engine.encode(chunks, start, "int8")]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures
    np.testing.assert_allclose(summaries, expected, atol=0.02)


def test_a_store_made_on_the_gpu_serves_on_the_cpu(cli):
    cli.encode({"a.txt": "The ferry leaves at dawn."}, "--device", "cuda")
    there, on_cpu = (
        cli.json("query", "ferry?", "--trace", "--device", device) for device in ("cuda", "cpu")
    )
    assert there["backend"] == plan_engine(Settings()).backend
    assert on_cpu["sources"][0]["cached"]
    best = [answer["trace"]["first_logprobs"][0][1] for answer in (there, on_cpu)]
    assert best[0] == pytest.approx(best[1], abs=0.2)


def test_training_on_the_gpu_lowers_the_loss(cli):
    rows = ({"text": f"Boat {n} sailed from the island of Mull in {1900 + n}."} for n in range(40))
    recipe = (
        'steps = 30\nvalidate_every = 10\n[[sources]]\nfiles = "*.jsonl"\nvalidation_share = 0.2'
    )
    write_files(cli.folder, {"rows.jsonl": json_lines(*rows), "recipe.toml": recipe})
    options = ("--model", cli.model, "--device", "cuda", "--threads", "3", "--json")
    result = json.loads(cli("train", "recipe.toml", "-o", "run", *options).stdout)
    assert result["validation"][-1]["loss"] < result["validation"][0]["loss"]
