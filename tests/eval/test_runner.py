"""Plans, and what the runner measures, against the model reading plain text."""

import time
from statistics import fmean

import numpy as np
import pytest
from support import REPOSITORY, json_lines, log_softmax, write_files, write_tiny_reader

from statecache.engine.chunk_encoder import ChunkEncoder
from statecache.errors import ModelError, UsageError
from statecache.eval.metrics import exact_match, f1
from statecache.eval.plan import make_plan
from statecache.eval.results import Estimate
from statecache.model.folder import find_model
from statecache.model.state import zero_state
from statecache.settings import Settings

PLANS = sorted((REPOSITORY / "configs/eval").glob("*.toml"))
SHIPS = [
    ("red " * 8, "ship one sails home to port at dusk"),
    ("red " * 7 + "blue", "a barge lies idle in the old dock"),
    ("red " + "green " * 7, "the tug pulls hard against a flood tide"),
    *((f"{colour} " * 8, f"{colour}s " * 8) for colour in ("grey", "pink", "teal", "gold")),
]


@pytest.fixture(scope="module")
def likelihood(weighing_model):
    """Of `text` after these pieces of text, from one pass with no store and no composition."""
    encoder = ChunkEncoder(find_model(str(weighing_model)), Settings(threads=1, device="cpu"))

    def read(pieces, text):
        *before, wanted = encoder.model.tokenizer.encode_all([*pieces, f" {text}"])
        tokens = [token for piece in (*before, wanted[:-1]) for token in piece]
        logits = encoder.engine.stream(zero_state(encoder.model.config)).feed(tokens, len(wanted))
        return log_softmax(logits)[np.arange(len(wanted)), wanted]

    return read


def settings_of(plan, *names):
    return [tuple(variant.settings.get(name) for name in names) for variant in plan.variants]


def test_squads_scores():
    assert exact_match("The  Tweed.", ["Clyde", "tweed"]) == 1
    assert exact_match("Tweed river", ["tweed"]) == 0
    assert f1("red red boat", ["a red ferry boat at sea", "tram"]) == pytest.approx(0.5)
    assert f1("", ["boat"]) == 0


def test_the_bootstrap_interval_is_near_the_normal_one():
    estimate = Estimate.of([0, 100] * 200)  # a standard error of 2.5
    assert (estimate.mean, estimate.low, estimate.high) == pytest.approx((50, 45.1, 54.9), abs=0.4)


def test_lists_multiply_and_rows_that_cannot_differ_are_run_once():
    flags = {"compose": "soup, concat", "weighting": "uniform,router", "k": "0,2", "stop": "a,b"}
    assert settings_of(make_plan("squad", flags, {}), *flags) == [
        ("none", "uniform", 0, "a,b"),
        ("soup", "uniform", 2, "a,b"),
        ("soup", "router", 2, "a,b"),
        ("concat", "uniform", 2, "a,b"),
    ]


def test_a_flag_outranks_the_plan_which_outranks_standing_choices_and_the_paper(tmp_path):
    text = 'task = "wikitext"\ncompose = "soup"\nk = 1\n[[rows]]\n[[rows]]\nk = 2\nreread = 1'
    file = write_files(tmp_path, {"mine.toml": text}) / "mine.toml"
    plan = make_plan(str(file), {"compose": "caso"}, {"k": 9, "codec": "fp16"})
    rows = [variant.overrides(plan.configured).resolve() for variant in plan.variants]
    assert [(row.compose, row.k, row.reread) for row in rows] == [("caso", 1, 0), ("caso", 2, 1)]
    assert (rows[0].codec, rows[0].retriever, rows[0].weighting) == ("fp16", "dense", "uniform")


@pytest.mark.parametrize(
    ("task", "flags", "message"),
    [
        ("squid", {}, "not a task"),
        ("squad", {"compose": "soup,stew"}, "stew"),
        ("squad", {"path": "*.md"}, "--path does not apply"),
        ("squad", {"max_time": 60}, "--max-time does not apply"),
        ("squad", {"k": []}, "empty list"),
        ("needle", {"k": "3"}, "-k does not apply"),
        ("needle", {"segment": 3}, "this task's are words, segments"),
        ("needle", {"segments": "4,0"}, "segments"),
    ],
)
def test_a_wrong_table_is_refused(task, flags, message):
    with pytest.raises(UsageError, match=message):
        make_plan(task, flags, {})


def test_log_perplexity_is_the_second_halfs_after_other_passages(evaluate, likelihood, tmp_path):
    text = "".join(f"{first} {second}\n" for first, second in SHIPS)
    data = write_files(tmp_path, {"ships.txt": text}) / "ships.txt"
    own, best, second = (first.strip() for first, _ in SHIPS[:3])

    def measured(**flags):
        return evaluate("wikitext", data=data, **flags)[1][0][0].main_score

    def expected(*chunks):
        pieces = [piece for chunk in chunks for piece in (chunk, "\n\n")]
        return pytest.approx(-likelihood([*pieces, own], SHIPS[0][1]).mean(), abs=1e-4)

    assert measured(k=0) == expected()
    assert measured(k=1, compose="picaso-r") == expected(best)
    assert measured(k=2, compose="concat") == expected(second, best)
    assert measured(k=2, compose="concat", order="best-first") == expected(best, second)
    assert measured(k=2, compose="concat", order="best-first") != expected(second, best)


def test_multiple_choice_goes_by_likelihood_per_character(evaluate, likelihood, tmp_path):
    choices = ["a", "the station and the island", "xylophone quiz"]
    totals = [likelihood(["Question: Where?\nAnswer:"], text).sum() for text in choices]
    best = int(np.argmax([total / len(text) for total, text in zip(totals, choices, strict=True)]))
    assert best != np.argmax(totals)
    rows = ({"question": "Where?", "choices": choices, "answer": at} for at in range(3))
    data = write_files(tmp_path, {"set.jsonl": json_lines(*rows)}) / "set.jsonl"
    [row], [outcomes] = evaluate("arc", data=data)
    assert [outcome.main_score for outcome in outcomes] == [100 * (at == best) for at in range(3)]
    assert (row.chance, row.recall, row.state_bytes) == (pytest.approx(100 / 3), None, 0)


def test_a_pool_is_read_in_its_own_order_whatever_the_retriever_thinks(evaluate, likelihood):
    [row], _ = evaluate("msmarco", compose="concat")
    pieces = ["Iron sinks.", "\n\n", "Cork floats.", "\n\n", "Lead too.", "\n\n"]
    expected = -likelihood([*pieces, "Question: what floats\nAnswer:"], "cork").mean()
    assert row.scores["log_perplexity"].mean == pytest.approx(expected, abs=1e-4)


def test_attribution_is_right_when_the_gold_chunk_helps_most(evaluate, likelihood, tmp_path):
    texts = [f"{first}{second}." for first, second in SHIPS]
    answers = [text.split()[-2] for text in texts]
    rows = (
        {"context": text, "qas": [{"question": "Which?", "answers": [answer]}]}
        for text, answer in zip(texts, answers, strict=True)
    )
    data = write_files(tmp_path, {"set.jsonl": json_lines(*rows)}) / "set.jsonl"
    [row], [outcomes] = evaluate("attribution", data=data, compose="soup", distractors=6)

    def most_helpful(answer):
        prompt = "Question: Which?\nAnswer:"
        return np.argmax([likelihood([text, "\n\n", prompt], answer).sum() for text in texts])

    expected = [100 * (most_helpful(answer) == at) for at, answer in enumerate(answers)]
    assert [outcome.scores["leave_one_in"] for outcome in outcomes] == expected
    assert row.chance == pytest.approx(100 / 7)


def test_the_gold_weight_is_its_share_of_the_relevance(evaluate):
    flags = {"compose": "soup,concat", "weighting": "uniform,retriever", "gamma": 100}
    (uniform, retriever, concat), _ = evaluate("distractors", limit=9, distractors=3, **flags)
    assert (uniform.gold_weight, retriever.gold_weight) == pytest.approx((25, 100))
    assert (concat.gold_weight, concat.recall, concat.chunks) == (None, None, 4)


def test_hotpotqa_can_keep_only_the_documents_that_search_ranks_first(evaluate):
    rows, _ = evaluate("hotpotqa", limit=3, documents=40, keep=[0, 10], max_tokens=1)
    assert [row.chunks for row in rows] == [40, 10]
    assert [row.gold_weight for row in rows] == pytest.approx([5, 20])


def test_from_states_alone_a_model_with_none_learns_nothing(evaluate, tiny_llama, tmp_path):
    def losses(d_state):
        model = write_tiny_reader(tmp_path / str(d_state), tiny_llama, d_state=d_state)
        table = {"model": str(model), "prefix": "<s>Notes:", "compose": "picaso-r", "k": [0, 2]}
        rows, _ = evaluate("wikitext", limit=2, states_only=True, **table)
        return {row.scores["log_perplexity"].mean for row in rows}

    assert (len(losses(0)), len(losses(4))) == (1, 2)


def test_a_row_is_compared_with_the_first_example_by_example(evaluate):
    (first, second), outcomes = evaluate("wikitext", compose="soup", k="0,2")
    without, given = ([outcome.main_score for outcome in row] for row in outcomes)
    assert second.scores["log_perplexity"].mean == pytest.approx(fmean(given))
    assert (first.difference, second.difference) == (None, Estimate.of(np.subtract(given, without)))
    assert second.difference.low < second.difference.high
    other_questions, _ = evaluate(
        "squadshifts",
        weighting="uniform",
        distractors=0,
        limit=99,
        max_tokens=1,
        domain="reddit,amazon",
    )
    assert other_questions[1].difference is None


@pytest.mark.parametrize("task", ["squad", "wikitext"])
def test_encoding_on_demand_is_no_part_of_a_questions_cost(evaluate, monkeypatch, task):
    """The clock stands still, except for a second with each token that is encoded."""
    encoded, read_chunks = [], ChunkEncoder.read_chunks

    def slowly(*arguments):
        for key, tokens, reading in read_chunks(*arguments):
            encoded.append(len(tokens))
            yield key, tokens, reading

    monkeypatch.setattr(ChunkEncoder, "read_chunks", slowly)
    monkeypatch.setattr(time, "perf_counter", lambda: float(sum(encoded)))
    flags = {"limit": 5, "compose": "soup,caso", "k": 3, "prefix": "Read."}
    cached, _ = evaluate(task, **flags)
    once = len(encoded)
    assert evaluate(task, cache_bytes=0, **flags)[0] == cached
    assert len(encoded) - once == 2 * 5 * 3 >= 2 * once
    assert {(row.latency_ms, row.encoded_tokens_per_s) for row in cached} == {(0, 1)}
    assert cached[0].tokens_read == evaluate(task, **flags | {"compose": "none"})[0][0].tokens_read


def test_each_model_and_codec_has_a_store_of_its_own(evaluate, tiny_model, weighing_model):
    models = [str(tiny_model), str(weighing_model)]
    rows, _ = evaluate("msmarco", compose="soup", model=models, codec="fp32,int8")
    named = [(row.settings["model"], row.settings["codec"]) for row in rows]
    assert sorted(named) == sorted((model, codec) for model in models for codec in ("fp32", "int8"))
    size = {row.settings["codec"]: row.state_bytes for row in rows}
    assert size["fp32"] > 2 * size["int8"] > 0
    with pytest.raises(ModelError, match="no static weigher"):
        evaluate("bfcl", model=models[0])


@pytest.mark.parametrize("prefix", ["", "Read."])
def test_a_rows_states_are_made_by_its_own_engine(evaluate, tmp_path, prefix):
    engines = [("native", "int8"), ("native", "fp32"), ("reference", "fp32"), ("reference", "bf16")]
    blocks = [f'[[rows]]\nbackend = "{name}"\nprecision = "{bits}"\n' for name, bits in engines]

    def losses(*rows):
        plan = write_files(tmp_path, {"plan.toml": 'task = "msmarco"\n' + "".join(rows)})
        _, outcomes = evaluate(plan / "plan.toml", compose="soup", prefix=prefix)
        return [outcome.main_score for [outcome] in outcomes]

    alone = [loss for block in blocks for loss in losses(block)]
    assert losses(*blocks) == alone
    assert len({alone[0], alone[1], alone[3]}) == 3


@pytest.mark.parametrize("plan", PLANS, ids=lambda plan: plan.stem)
def test_a_plan_runs_at_toy_size(evaluate, tiny_llama, plan):
    variants = make_plan(str(plan), {}, {}).variants
    smaller = {"words": 64} if "needle" in plan.stem else {}
    needs_attention = plan.stem.startswith(("set-llm", "smollm2"))
    smaller |= {"model": str(tiny_llama)} if needs_attention else {}
    rows, _ = evaluate(plan, limit=1, max_tokens=2, **smaller)
    methods = {variant.settings.get("compose", "picaso-r") for variant in variants}
    assert {row.settings["compose"] for row in rows} == methods
    has_figures = needs_attention or plan.stem.startswith(
        ("builtin-", "reader-", "weighted-", "xquad-")
    )
    assert has_figures or "never run at full size" in plan.read_text()
