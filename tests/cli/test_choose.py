import json
from itertools import permutations

import numpy as np
import pytest
from support import json_lines, log_softmax, transformers_logprobs, write_files

from statecache.model.folder import find_model

QUESTION, OPTIONS = "What floats?", ["cork", "cold iron", "oak", "a bar of lead"]


@pytest.fixture
def cli(cli, tiny_llama):
    cli.env = {"STATECACHE_MODEL": str(tiny_llama)}
    return cli


def flags(options):
    return [word for option in options for word in ("-c", option)]


def batch(cli, rows, *options, exit=0):
    lines = cli("choose", "--batch", "-", *options, stdin=json_lines(*rows), exit=exit).stdout
    return [*map(json.loads, lines.splitlines())]


def logprobs(chosen):
    by_option = {each["option"]: each["probability"] for each in chosen["options"]}
    return np.log([by_option[option] for option in OPTIONS])


@pytest.mark.parametrize(
    ("mask", "positions", "is_invariant"),
    [
        ("causal-set", "set", True),
        ("prefix-set", "set", True),
        ("prefix", "none", True),
        ("prefix", "ordinary", False),
        ("causal", "set", False),
    ],
)
def test_only_a_set_hides_the_order_of_options_and_context(cli, mask, positions, is_invariant):
    contexts = [["Cork floats.", "Iron sinks fast."], ["Iron sinks fast.", "Cork floats."]] * 12
    rows = [
        {"question": QUESTION, "choices": order, "context": context}
        for order, context in zip(permutations(OPTIONS), contexts, strict=True)
    ]
    answers = batch(cli, rows, "--mask", mask, "--positions", positions)
    assert [[it["option"] for it in a["options"]] for a in answers] == [
        [*r["choices"]] for r in rows
    ]
    spread = np.ptp([*map(logprobs, answers)], axis=0).max()
    assert spread < 1e-4 if is_invariant else spread > 1e-2


def test_the_causal_model_gives_the_likelihoods_of_transformers(cli, tiny_llama):
    encode = find_model(str(tiny_llama)).tokenizer.encode
    listed = [f"- {option}\n" for option in OPTIONS]
    pieces = [f"Question: {QUESTION}\n\nChoices:\n", *listed, "Answer:"]
    prompt = [token for piece in pieces for token in encode(piece)]

    def likelihood(answer):
        rows = transformers_logprobs(tiny_llama, prompt + answer)[len(prompt) - 1 : -1]
        return rows[np.arange(len(answer)), answer].sum()

    expected = log_softmax(np.array([likelihood(encode(f" {option}\n")) for option in OPTIONS]))
    chosen = cli.json("choose", QUESTION, *flags(OPTIONS), "--mask=causal", "--positions=ordinary")
    np.testing.assert_allclose(logprobs(chosen), expected, atol=1e-3)
    assert (chosen["answer"], chosen["backend"]) == (OPTIONS[expected.argmax()], "reference")


def test_it_prints_the_likeliest_first_with_the_model_of_the_store(cli, tiny_llama):
    cli.env, cli.model = {}, tiny_llama
    cli.encode({"a.txt": "Cork floats."})
    options = flags(["oak", "\x1b[2Jcork, which is the bark of an oak"])
    first, second = cli("choose", QUESTION, *options).stdout.splitlines()
    assert (first.split(), second.split()[:2]) == (["100.0%", "oak"], ["0.0%", r"\x1b[2Jcork,"])
    assert cli("choose", QUESTION, *options, "-q").stdout == "oak\n"


def test_a_bad_row_gets_an_error_line_and_the_rest_their_answers(cli):
    rows = [
        {"id": 1, "question": QUESTION, "choices": ["cork"]},
        {"id": 2, "question": QUESTION, "options": OPTIONS, "context": "Cork floats."},
        {"id": 3, "question": QUESTION, "choices": "cork, iron"},
    ]
    few, valid, unlisted = batch(cli, rows, exit=3)
    assert "at least two" in few["error"]["message"]
    assert sum(each["probability"] for each in valid["options"]) == pytest.approx(1)
    assert (unlisted["id"], unlisted["error"]["code"]) == (3, "bad_input")


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ([], "at least two options"),
        (["-c", "cork"], "at least two options"),
        (["-c", "cork", "-c", " "], "is empty"),
        (["-c", "cork", "-c", "iron " * 900], "past the model's 1,024 positions"),
        (["-c", "cork", "-c", "iron", "--model", "builtin"], "recurrent layers"),
        (["-c", "cork", "-c", "iron", "--backend", "native"], "leave out --backend"),
        (["-c", "cork", "-c", "iron", "--batch", "-"], "either"),
        (["-c", "cork", "-c", "iron", "--config", "bare.toml"], "choice_template"),
    ],
)
def test_what_cannot_be_chosen_is_refused(cli, arguments, phrase):
    write_files(cli.folder, {"bare.toml": 'choice_template = "{question}{options}"'})
    assert phrase in cli.fails("choose", QUESTION, *arguments, exit=2)
