"""The beam against scoring every quotation by itself; the consensus; and unmixing."""

import math

import numpy as np
import pytest
from support import BACKENDS, TINY, random_state

from statecache.arrays import log_softmax
from statecache.decode.beam import Beam, Quotation, consensus
from statecache.decode.generate import Place
from statecache.decode.span import Quotable
from statecache.decode.unmixing import Unmixer, scales, token_masses
from statecache.engine.plan import open_engine
from statecache.model.folder import find_model
from statecache.settings import Settings

TEXTS = ["The terns nest on the island, and the terns fly.", "The terns nest here."]
PRIORS = [0.0, -1.5]


@pytest.fixture(scope="module")
def model(tiny_model):
    return find_model(str(tiny_model))


@pytest.fixture(params=BACKENDS)
def opened(model, request):
    """Makes a stream that has read a question, and gives its logits."""
    settings = Settings(device="cpu", precision="fp32", backend=request.param)
    engine = open_engine(model.weights, settings)

    def open_stream():
        stream = engine.stream(random_state(TINY, 0))
        return stream, log_softmax(stream.feed([5])[0])

    return open_stream


def plain_logprob(opened, quotable, tokens):
    """A fresh stream, and a token at a time."""
    stream, logprobs = opened()
    total, live = logprobs[tokens[0]], dict(quotable.first_tokens(logprobs))[tokens[0]]
    live = list(quotable.word_starts(live))
    for length, wanted in enumerate([*tokens[1:], None], 1):
        [logits], followers = stream.feed([tokens[length - 1]]), quotable.followers(live, length)
        paid = max(PRIORS[text] for text, _ in live)
        odds = {
            token: logits[token] + max(PRIORS[text] for text, _ in starts) - paid
            for token, starts in followers.items()
        }
        if quotable.whole_words(live, length) or not odds:
            odds[None] = quotable.end_score(logits)
        total += odds[wanted] - np.logaddexp.reduce([*odds.values()])
        live = followers.get(wanted)
    return total


def test_a_full_search_finds_every_quotation_with_its_own_probability(model, opened):
    quotable = Quotable(model.tokenizer, "", TEXTS)
    stream, logprobs = opened()
    found = Beam(quotable, PRIORS, 99, threshold=math.inf).search(stream, logprobs, 99)
    answers = {quotable.text_at(quotation.places[0]) for quotation in found}
    assert {"terns", "terns fly", "terns nest here", "terns nest on the island", *TEXTS} <= answers
    for quotation in found[::5]:
        expected = plain_logprob(opened, quotable, quotation.tokens)
        assert quotation.logprob == pytest.approx(expected, abs=2e-3)

    firsts = {quotation.tokens[0] for quotation in found}
    total = np.logaddexp.reduce([quotation.logprob for quotation in found])
    assert total == pytest.approx(np.logaddexp.reduce(logprobs[list(firsts)]), abs=1e-3)
    np.testing.assert_allclose(stream.feed([7]), opened()[0].feed([7]), atol=1e-5)


def test_pruning_loses_nothing_within_reach_of_the_best(model, opened):
    quotable = Quotable(model.tokenizer, "", TEXTS)
    every, pruned = (Beam(quotable, PRIORS, 99, r).search(*opened(), 99) for r in (math.inf, 2))
    best = max(quotation.logprob for quotation in every)
    near = [quotation.tokens for quotation in every if quotation.logprob > best - 2]
    assert len(pruned) < len(every)
    assert all(tokens in [quotation.tokens for quotation in pruned] for tokens in near)


def test_the_width_and_the_token_limit_bound_the_search(model, opened):
    found = Beam(Quotable(model.tokenizer, "", TEXTS), PRIORS, 2, math.inf).search(*opened(), 3)
    assert len({quotation.tokens[0] for quotation in found}) == 3
    assert max(len(quotation.tokens) for quotation in found) == 2


def test_no_quotation_runs_through_the_stop_text(model, opened):
    quotable = Quotable(model.tokenizer, "\n", ["on the\nisland"])
    found = Beam(quotable, PRIORS, 99, math.inf).search(*opened(), 99)
    assert {quotable.text_at(q.places[0]) for q in found} == {"on", "on the", "the", "island"}


def test_the_consensus_is_what_the_quotations_share_and_not_the_likeliest(model):
    text = "in May 1871 at Oban"
    chances = {"Oban": 0.3, "1871": 0.2, "May 1871": 0.2, "in May 1871": 0.2}
    found = [
        Quotation([], [Place(0, text.index(words), text.index(words) + len(words))], math.log(p))
        for words, p in chances.items()
    ]
    best, overlap = consensus(found, Quotable(model.tokenizer, "", [text]))
    assert best is found[2]
    assert overlap == pytest.approx(0.2 * (2 / 3 + 1 + 4 / 5))


def test_unmixing_gives_back_the_scores_that_crosstalk_hides():
    rng = np.random.default_rng(0)
    head = (rng.standard_normal((50, 32)) + rng.standard_normal(32)).astype(np.float32)
    masses = token_masses([[*range(20), 3], [5, 20]], [1.0, 0.5])
    assert (masses[3], masses[5], masses[20]) == (2, 1.5, 0.5)
    scores = rng.standard_normal(21).astype(np.float32)
    logits = head @ (scores @ head[:21]) / 32
    assert np.abs(logits[:21] - scores).max() > 1

    found = Unmixer(head, masses, ridge=1e-6)(logits)
    np.testing.assert_allclose(found[:21] / scales(np.array([*masses.values()])), scores, atol=1e-2)
    assert (found[21:] == -np.inf).all()
