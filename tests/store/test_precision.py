"""All of a store's states have one precision, whichever run has made them."""

import pytest
from support import needs_kernels, substance, write_files

pytestmark = needs_kernels

FIRST, LATER = {"a.txt": "The ferry leaves at dawn."}, {"b.txt": "The puffins eat sand eels."}
EXACT = "--codec", "fp32"


def states(cli, name):
    return substance(cli.folder / name)["states"]


@pytest.mark.parametrize(("own", "other"), [("int8", "fp32"), ("fp32", "int8")])
def test_a_later_run_makes_the_states_that_the_first_would_have(cli, own, other):
    cli.encode(FIRST, *EXACT, "--precision", own, "--store", "mixed")
    for name in (own, other):
        cli.encode(LATER, *EXACT, "--precision", name, "--store", name)
    assert f"made in {own}" in cli("encode", "--precision", other, "--store", "mixed").stderr
    assert states(cli, "mixed") == states(cli, own) != states(cli, other)

    assert cli.json("encode", "--rebuild", "--store", "mixed")["chunks"]["encoded"] == 0
    cli("encode", "--rebuild", "--precision", other, "--store", "mixed")
    assert states(cli, "mixed") == states(cli, other)


def test_a_query_makes_a_missing_state_as_the_store_would_have(cli):
    cli.encode(FIRST | LATER, *EXACT, "--precision", "fp32")
    stored = cli.json("query", "When does the ferry leave?", "--trace")
    cli("encode", "--max-state-size", "0")
    missed = cli.json("query", "When does the ferry leave?", "--trace")
    assert missed["tokens"]["read"] > stored["tokens"]["read"]
    assert missed["trace"] == stored["trace"]


def test_a_store_of_no_states_keeps_the_precision_that_was_asked_for(cli):
    cli.encode(FIRST | LATER, *EXACT, "--precision", "fp32", "--store", "full")
    cli.encode({}, *EXACT, "--precision", "fp32", "--max-state-size", "0", "--store", "bare")
    cli("encode", "--rebuild", "--device", "cpu", "--store", "bare")
    full, bare = (cli.json("query", "ferry?", "--trace", "--store", it) for it in ("full", "bare"))
    assert bare["trace"] == full["trace"]


def test_naming_a_precision_makes_the_states_of_format_1_again_once(cli, thaw):
    thaw(1, "llama")
    write_files(cli.folder / "more", LATER)
    cli("encode", "more", "--precision", "fp32")
    assert cli.json("encode", "--rebuild")["chunks"]["reused"]
    first, second = (cli.json("encode", "--rebuild", "--precision", "fp32") for _ in range(2))
    assert first["chunks"]["encoded"] == first["chunks"]["total"] > 0
    assert second["chunks"]["encoded"] == 0
