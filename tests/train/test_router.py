"""Fitting a frozen model's weighers in closed form."""

from random import Random

import numpy as np
import pytest
from support import REPOSITORY, json_lines, write_files, write_tiny_reader

from statecache.compose.relevance import router_logits, static_logits
from statecache.model.folder import find_model
from statecache.train.router import Corpus, Features, fit_weigher

WORDS = ["ferry", "dawn", "puffin", "boiler", "tower", "coal", "keeper", "storm", "island", "radio"]


@pytest.fixture
def train(cli):
    """The shipped recipe, on paragraphs that share their words with their questions."""

    def paragraph(number):
        words = " ".join(Random(number).sample(WORDS, 3))
        asked = {"question": f"Which {words}?", "answers": [f"No. {number}"], "answer_start": 0}
        return {"context": f"No. {number} {words}.", "qas": [asked]}

    write_files(cli.folder, {"rows.jsonl": json_lines(*map(paragraph, range(60)))})
    recipe = REPOSITORY / "configs/train/router.toml"
    return "train", recipe, "--set", 'sources.0.files="rows.jsonl"', "--threads", "1", "-o", "out"


def test_a_router_finds_what_nearly_constant_summaries_hide():
    rng = np.random.default_rng(0)
    common, rotation = 3 * rng.normal(size=16), np.linalg.qr(rng.normal(size=(16, 16)))[0]

    def corpus(size):
        topics, noise = rng.normal(size=(size, 16)), rng.normal(size=(2, size, 16))
        chunks, questions = np.float32([[common + topics, noise[0]], [topics @ rotation, noise[1]]])
        gold = np.flatnonzero(topics[:, 0] > 0)  # only these are asked about
        return Corpus(Features(*chunks), Features(*questions[:, gold]), gold)

    weigher, _ = fit_weigher([corpus(1000)])
    chunks, questions, gold = corpus(60)
    logits = router_logits(weigher.router, chunks.summaries[:, None], questions.summaries)
    assert (logits.argmax(0) == gold).mean() > 0.7
    assert weigher.lexical.gamma < weigher.router.gamma / 10  # the embeddings are noise
    priors = static_logits(weigher.static, chunks.summaries)
    assert priors[gold].mean() > np.delete(priors, gold).mean() + 1


def test_a_fitted_router_weighs_a_store_that_is_already_there(cli, train):
    cli.encode({"a.md": "The ferry radio storm.", "b.md": "The puffin tower coal."})
    [validation] = cli.json(*train, "--model", cli.model)["validation"]
    assert validation["exact"] > 0.3  # among 60
    assert find_model(str(cli.folder / "out")).digest == find_model(str(cli.model)).digest
    options = "--model", "out", "--weighting", "router"
    best, other = cli.json("query", "The puffin tower coal?", *options)["sources"]
    assert (best["path"], best["cached"]) == ("b.md", True)
    assert best["weight"] > 2 * other["weight"]


def test_a_readers_router_does_not_depend_on_its_adapter(cli, train, tiny_llama):
    cli.model = write_tiny_reader(cli.folder / "reader", tiny_llama)
    cli.encode({"a.md": "The ferry radio.", "b.md": "The ferry tower."})
    cli(*train, "--model", cli.model)

    def weights():
        answer = cli.json("query", "The ferry?", "--model", "out", "--weighting", "router")
        return {it["path"]: it["weight"] for it in answer["sources"]}, answer["confidence"]

    before = weights()
    write_tiny_reader(cli.folder / "out", tiny_llama, adapter=1.0)
    after = weights()
    assert after[0] == before[0]
    assert after[1] != before[1]


def test_too_few_questions_are_refused(cli, train):
    options = "--model", cli.model, "--set", "sources.0.limit=1"
    assert "too few chunks" in cli(*train, *options, exit=None).stderr
    assert not (cli.folder / "out/config.json").exists()
