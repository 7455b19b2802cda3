import json

import numpy as np
import pytest
import torch
from support import TINY, json_lines, log_softmax, random_state, random_tokens, write_files

from statecache.engine.nn.engine import TorchEngine
from statecache.model.folder import find_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.2)])
def test_the_gpu_agrees_with_the_cpu(tiny_model, precision, tolerance):
    weights, start = find_model(str(tiny_model)).weights, random_state(TINY)
    batch = [random_tokens(length) for length in (1, 63, 600)]
    results = []
    for engine in (
        TorchEngine(weights, "cpu", "fp32", 1),
        TorchEngine(weights, "cuda", precision, 1),
    ):
        streams = [engine.stream(state) for state in engine.read(batch, [start] * 3)]
        results.append([log_softmax(s.feed(t)) for s in streams for t in ([5, 6, 7], [8])])
    np.testing.assert_allclose(*results, atol=tolerance)


def test_a_store_made_on_the_gpu_serves_on_the_cpu(cli):
    cli.encode({"a.txt": "The ferry leaves at dawn."}, "--device", "cuda")
    on_gpu, on_cpu = (
        cli.json("query", "ferry?", "--trace", "--device", device) for device in ("cuda", "cpu")
    )
    assert on_gpu["backend"] == "reference"
    assert on_cpu["sources"][0]["cached"]
    best = [answer["trace"]["first_logprobs"][0][1] for answer in (on_gpu, on_cpu)]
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
