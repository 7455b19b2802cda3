"""Learned weights, reranking and attribution, against transformers reading the text."""

import shutil

import numpy as np
import pytest
import torch
from support import TINY, Cli, transformers_logprobs, write_model
from transformers import AutoModel, BertConfig, BertForSequenceClassification

from statecache.model.weigher import KEY_WIDTH, Router, Weigher, write_weigher
from statecache.sample import SAMPLE_CORPUS

QUESTION = "When does the ferry leave the station?"
EXACT = ("--precision", "fp32", "--trace")

rng = np.random.default_rng(0)
ROUTER = Router(*rng.standard_normal((2, KEY_WIDTH, TINY.d_model), np.float32), np.float32(5))
STATIC = rng.standard_normal(TINY.d_model, np.float32)


@pytest.fixture(scope="module")
def stocked(tmp_path_factory, forker):
    """The weigher comes after the encoding, as one trained on a frozen model does."""
    folder = tmp_path_factory.mktemp("stocked")
    shutil.copytree(SAMPLE_CORPUS, folder / "docs")
    cli = Cli(folder, write_model(folder / "model", bos=True), forker=forker)
    cli.encode({}, "--codec", "fp32", "--precision", "fp32", "--chunk-tokens", "64")
    assert "no router weigher" in cli.fails("query", QUESTION, "--weighting", "router", exit=1)
    write_weigher(cli.model, Weigher(ROUTER, STATIC))
    return cli


def last_residuals(folder, sequences):
    model, residuals = AutoModel.from_pretrained(folder, dtype=torch.float32), []
    model.norm_f.register_forward_pre_hook(lambda _, given: residuals.append(given[0][0, -1]))
    with torch.no_grad():
        for tokens in sequences:
            model(torch.tensor([tokens]))
    return torch.stack(residuals).numpy()


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.mark.parametrize("kind", ["static", "router"])
def test_a_learned_weighting_keeps_the_best_k_of_the_candidates(stocked, kind):
    every = stocked.json("query", QUESTION, "-k", "12", *EXACT)
    options = ("--weighting", kind, "--candidates", "12", "-k", "3", *EXACT)
    answer = stocked.json("query", QUESTION, *options)
    trace, found = answer["trace"], every["sources"]
    texts = [trace["prefix_tokens"] + chunk for chunk in reversed(every["trace"]["chunk_tokens"])]
    *chunks, question = last_residuals(stocked.model, [*texts, trace["prompt_tokens"]])
    logits = {
        "static": unit(np.array(chunks)) @ STATIC,
        "router": 5 * unit(chunks @ ROUTER.chunk.T) @ unit(ROUTER.question @ question),
    }[kind]
    best = np.argsort(-logits)[:3]
    assert [source["id"] for source in answer["sources"]] == [found[at]["id"] for at in best]
    shares = np.exp(logits[best]) / np.exp(logits[best]).sum()
    assert [source["weight"] for source in answer["sources"]] == pytest.approx(shares, abs=1e-3)
    readings = 2 if kind == "router" else 1
    assert answer["tokens"]["read"] == readings * len(trace["prompt_tokens"])


def test_attribution_is_the_change_in_the_answers_likelihood(stocked):
    options = ("-k", "2", "--decode", "free", "--max-tokens", "1", *EXACT)
    answer = stocked.json("query", QUESTION, "--attribute", *options)
    trace = answer["trace"]
    token, with_both = trace["first_logprobs"][0]
    with_none, with_second, with_best = (
        transformers_logprobs(stocked.model, [1, *chunk, *trace["prompt_tokens"]])[-1, token]
        for chunk in ([], *trace["chunk_tokens"])
    )
    expected = [
        {"leave_one_in": alone - with_none, "leave_one_out": with_both - other}
        for alone, other in ((with_best, with_second), (with_second, with_best))
    ]
    for source, scores in zip(answer["sources"], expected, strict=True):
        assert source["attribution"] == pytest.approx(scores, abs=1e-3)
    assert abs(with_best - with_second) > 0.01
    assert stocked("query", QUESTION, "--attribute").stdout.count(" alone ") == 5


def test_normalising_changes_a_mixture_but_not_one_chunk(stocked):
    def first_logprobs(*options):
        answer = stocked.json("query", QUESTION, *options, *EXACT)
        return [logprob for _, logprob in answer["trace"]["first_logprobs"]]

    for k, is_same in (("1", True), ("4", False)):
        plain = pytest.approx(first_logprobs("-k", k), abs=1e-4)
        assert (first_logprobs("-k", k, "--normalise") == plain) == is_same


@pytest.mark.filterwarnings("ignore")  # the exporter's
@pytest.mark.parametrize("kind", ["onnx", pytest.param("torch", marks=pytest.mark.slow)])
def test_a_reranker_orders_the_candidates_by_its_logit(stocked, minilm, tmp_path, kind):
    from tokenizers import Tokenizer

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = BertConfig(num_hidden_layers=1, num_labels=1, initializer_range=0.5, **sizes)
    model = BertForSequenceClassification(config).eval()
    tokenizer = Tokenizer.from_file(shutil.copy(f"{minilm}/tokenizer.json", tmp_path))
    tokenizer.no_padding()

    def inputs(text):
        pair = tokenizer.encode(QUESTION, text)
        return tuple(torch.tensor([ids]) for ids in (pair.ids, pair.attention_mask, pair.type_ids))

    if kind == "torch":
        model.save_pretrained(tmp_path)
    else:
        names = ["input_ids", "attention_mask", "token_type_ids"]
        axes = {"input_names": names, "dynamic_axes": {name: {1: "length"} for name in names}}
        torch.onnx.export(model, inputs("a"), tmp_path / "model.onnx", dynamo=False, **axes)

    found = stocked.json("search", QUESTION, "-k", "9")["sources"]
    logits = {source["id"]: model(*inputs(source["text"])).logits.item() for source in found}
    options = ("--reranker", tmp_path, "--candidates", "9", "-k", "3")
    sources = stocked.json("query", QUESTION, *options)["sources"]
    best = sorted(logits, key=logits.get, reverse=True)[:3]
    assert {source["id"]: source["score"] for source in sources} == pytest.approx(
        {id: logits[id] for id in best}, abs=1e-4
    )
    assert sources[0]["weight"] > sources[2]["weight"]


def test_an_embedder_is_no_reranker(stocked, minilm):
    assert "cross-encoder" in stocked.fails("search", QUESTION, "--reranker", minilm, exit=1)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["--candidates", "9"], "--candidates does not apply"),
        (["--compose", "none", "--attribute"], "--attribute"),
        (["--compose", "concat", "--normalise"], "--normalise"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(stocked, arguments, phrase):
    assert phrase in stocked.fails("query", QUESTION, *arguments, exit=2)
