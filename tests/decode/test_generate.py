import math

import numpy as np
import pytest
from support import TINY, random_state

from statecache.arrays import log_softmax
from statecache.decode.answer_generator import quote
from statecache.decode.generate import FreeDecoder, generate, sampler
from statecache.decode.span import Quotable, SpanDecoder, echo_penalties
from statecache.engine.plan import open_engine
from statecache.model.folder import find_model
from statecache.settings import Settings

END = 0


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return find_model(str(tiny_model)).tokenizer


class Scripted:
    """A model that, step by step, ranks the given tokens above all others."""

    def __init__(self, *steps):
        self._steps = iter(steps)

    def feed(self, tokens, last=1):
        logits = np.zeros((last, TINY.vocab_size), np.float32)
        for row in logits:
            for rank, token in enumerate(next(self._steps, [END])):
                row[token] = 30 - rank
        return logits


def run(decoder, *steps, max_tokens=50):
    stream = Scripted(*steps)
    result = generate(
        stream, log_softmax(stream.feed([])[0]), decoder, max_tokens, lambda text: None
    )
    return decoder.answer(), result


def wanting(tokenizer, text):
    return [[token] for token in tokenizer.encode(text)]


def test_a_span_follows_the_text_when_the_model_would_leave_it(tokenizer):
    decoder = SpanDecoder(Quotable(tokenizer, "", ["at the station", "on the island"]))
    [the], [boat, *_], [island] = map(tokenizer.encode, (" the", " boat", " island"))
    answer, result = run(decoder, [the], [boat, island])
    assert (answer, result.tokens) == ("the island", [the, island])
    assert result.logprob == pytest.approx(-math.log(1 + math.e), abs=1e-3)


@pytest.mark.parametrize(("text", "whole"), [("Go to Zyxqw now", "Zyxqw"), ("Go to 北京", "北")])
def test_a_span_is_never_empty_and_never_ends_inside_a_word_or_character(tokenizer, text, whole):
    first = tokenizer.encode(whole)[0]
    assert run(SpanDecoder(Quotable(tokenizer, "", [text])), [END, first])[0] == whole


@pytest.mark.parametrize(("penalty", "expected"), [(0.5, "station"), (2, "island")])
def test_the_echo_penalty_turns_a_span_from_the_questions_words(tokenizer, penalty, expected):
    penalties = echo_penalties(tokenizer, "Station?", penalty)
    decoder = SpanDecoder(Quotable(tokenizer, "", ["a station", "an island"]), penalties)
    assert run(decoder, tokenizer.encode(" station island"))[0] == expected


def test_a_span_never_starts_inside_a_word(tokenizer):
    inner = tokenizer.encode("Zyxqw")[2]
    assert run(SpanDecoder(Quotable(tokenizer, "", ["Zyxqw"])), [inner])[0] == "Zyxqw"


def test_a_span_ends_at_the_stop_text_or_at_the_token_limit(tokenizer):
    texts, steps = ["on the island of the station"], wanting(tokenizer, " the island\n")
    assert run(SpanDecoder(Quotable(tokenizer, "\n", texts)), *steps)[0] == "the island"
    assert run(SpanDecoder(Quotable(tokenizer, "\n", texts)), *steps, max_tokens=1)[0] == "the"


def test_free_decoding_skips_padding_rows_and_ends_at_the_stop_text(tokenizer):
    steps = [[TINY.vocab_size - 1, *step] for step in wanting(tokenizer, "\n 北 café\nQuestion:")]
    assert run(FreeDecoder(tokenizer, "\n"), *steps)[0] == "北 café"


def test_of_several_places_the_quote_is_the_one_that_fits_the_question(tokenizer):
    texts = ["Rats came to the island. Terns nest on the island too."]
    decoder = SpanDecoder(Quotable(tokenizer, "", texts))
    run(decoder, *wanting(tokenizer, " the island"))
    found = quote(decoder.places(), texts, "Where do terns nest?")
    assert texts[0][found.sentence_start : found.sentence_end] == "Terns nest on the island too."


@pytest.mark.parametrize("max_tokens", [1, 2, 5, 40])
def test_reading_ahead_in_a_quotation_changes_nothing(tiny_model, max_tokens):
    model = find_model(str(tiny_model))
    engine = open_engine(model.weights, Settings(device="cpu", precision="fp32"))
    texts = ["The terns nest on the island. " * 3 + "The terns fly south.", "The terns nest here."]

    def decode(seed, lookahead):
        stream, decoder = (
            engine.stream(random_state(TINY, seed)),
            SpanDecoder(Quotable(model.tokenizer, "", texts)),
        )
        logprobs = log_softmax(stream.feed([5])[0])
        return generate(stream, logprobs, decoder, max_tokens, lambda text: None, lookahead)

    for seed in range(10):
        plain, fast = decode(seed, lookahead=0), decode(seed, lookahead=3)
        assert fast.tokens == plain.tokens
        assert fast.logprob == pytest.approx(plain.logprob, abs=1e-3)


def test_the_best_noisy_score_is_a_draw_at_that_temperature():
    sample, logprobs = sampler(2.0, seed=0), np.log(np.array([0.64, 0.36], np.float32))
    share = np.mean([sample(logprobs).argmax() == 0 for _ in range(4000)])
    assert share == pytest.approx(0.8 / 1.4, abs=0.025)
