"""The builtin model as a user meets it, on notes that it has never seen."""

import numpy as np
import pytest
from support import Cli, transformers_logprobs

from statecache.model.folder import ASSETS

BUILT = "When was the lighthouse built?"
NOTES = {
    "light.md": "# History ¶\n\nSee § 4 → Towers. The lighthouse was built in 1871 by Thomas\n"
    "Allen, after a storm had wrecked the harbour.",
    "boiler.md": "## Boiler\n\n- It stands in the cellar.\n- The boiler is serviced by Ada Moore.",
    "ferry.txt": "The ferry passes the lighthouse at noon. It carries 120 passengers.",
}


@pytest.fixture(scope="module")
def stocked(tmp_path_factory, forker):
    cli = Cli(tmp_path_factory.mktemp("builtin"), "builtin", forker=forker)
    cli.encode(NOTES)
    return cli


@pytest.fixture
def ask(stocked, monkeypatch):
    def answer(question, *options, **settings):
        env = {f"STATECACHE_{name.upper()}": str(value) for name, value in settings.items()}
        monkeypatch.setattr(stocked, "env", env)
        return stocked.json("query", question, *options)

    return answer


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ((), {}),
        ((), {"beam": 1}),
        (("--temperature=0.1", "--seed=0"), {}),
        (("--reread=1",), {}),
        (("--compose=concat",), {}),
        (("--backend=reference",), {}),
    ],
    ids=str,
)
def test_it_quotes_the_answer_with_confidence_however_it_is_run(ask, options, settings):
    found = ask(BUILT, *options, **settings)
    assert found["answer"] == "1871"
    assert found["confidence"] > 0.5


def test_it_reads_lists_and_casual_questions(ask):
    assert ask("who services the boiler")["answer"] == "Ada Moore"


def test_it_withholds_an_answer_that_the_notes_do_not_hold(ask):
    found = ask("Why was the chapel painted in the cellar?", "--min-confidence=0.5")
    assert (found["answer"], found["quote"]) == ("", None)
    assert found["sources"]


def test_the_chunk_prior_favours_the_better_source(ask):
    question = "In what year did the ferry first pass the lighthouse?"  # the ferry's note has none
    quoted = [ask(question, gamma=0.1, chunk_prior=power)["quote"]["source"] for power in (0, 100)]
    assert quoted == [1, 0]


def test_free_decoding_comes_with_a_warning(stocked):
    assert "trained to quote" in stocked("query", BUILT, "--decode=free", "--max-tokens=2").stderr


def test_transformers_gives_its_log_probabilities(cli):
    cli.model = "builtin"
    cli.encode({"light.md": NOTES["light.md"]}, "--codec=fp32", "--precision=fp32")
    trace = cli.json("query", BUILT, "--trace", "--precision=fp32")["trace"]
    tokens = trace["chunk_tokens"][0] + trace["prompt_tokens"]
    ids, logprobs = zip(*trace["first_logprobs"], strict=True)
    expected = transformers_logprobs(ASSETS / "builtin", tokens)[-1, list(ids)]
    np.testing.assert_allclose(logprobs, expected, atol=1e-3)
