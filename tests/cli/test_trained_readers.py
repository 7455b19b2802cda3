"""The trained readers with their real weights, on the native kernels.

The default's base is a large download, so its cases are slow ones, and the 135M stands in for it.
"""

import json
from random import Random

import pytest
from support import SMALL_READER, needs_kernels, sentences, write_files

from statecache.errors import DownloadError
from statecache.model.folder import find_model

pytestmark = needs_kernels
READERS = [pytest.param(SMALL_READER, id="135m"), pytest.param("reader", marks=pytest.mark.slow)]
with_builtin = pytest.mark.parametrize("model", [*READERS, "builtin"])


@pytest.fixture(params=READERS)
def model(request):
    return request.param


@pytest.fixture(autouse=True)
def _downloaded(cli, model, minilm):
    try:
        find_model(model)
    except DownloadError:
        pytest.skip("the reader's base cannot be downloaded")
    cli.model = model


def test_its_digest_is_the_one_that_stores_know_it_by(model):
    known = {
        SMALL_READER: "8d772da771b70b18fe18a980daee1de7",
        "reader": "884d718bb0e813d3c818ee488eb208da",
    }
    assert find_model(model).digest == known[model]


def test_the_demo_gives_a_fact_a_command_a_no_and_declines_the_last(cli):
    fact, how_to, no, unanswerable = answers = cli.json("demo", "--model", cli.model)["answers"]
    assert fact["answer"] == "7410"
    assert "stowage restore latest --only projects/report.txt \\\n    --to" in how_to["answer"]
    assert no["answer"].startswith("No. Members may not use the lathe")
    assert [answer["declined"] for answer in answers] == [False, False, False, True]
    assert (unanswerable["answer"], unanswerable["quote"]) == ("", None)
    assert unanswerable["sources"]
    for answer in answers[:3]:
        quote = answer["quote"]
        source = answer["sources"][quote["source"]]
        assert answer["answer"].endswith(source["text"][quote["start"] : quote["end"]])
        assert (answer["backend"], source["cached"]) == ("native", True)
        assert source["heading"]


def test_it_declines_to_say_of_one_thing_what_the_documents_say_of_another(cli, minilm):
    ports = {"Gitea": 3000, "Paperless": 8010, "Navidrome": 4533}
    rows = (f"| {name} | {port} |\n" for name, port in ports.items())
    table = "| Service | Port |\n|---|---|\n" + "".join(rows)
    cli.embedder = minilm
    cli.encode({"server.md": f"# Home server\n\n{table}"})
    assert "8010" in cli("query", "What port does Paperless use?", "-q").stdout
    assert cli.json("query", "What port does Immich use?")["declined"]

    (cli.folder / "docs/server.md").write_text(table.replace("8010", "8020"))
    assert "has changed" in cli("query", "What port does Paperless use?", "-q").stderr


@with_builtin
def test_a_span_is_not_given_without_its_negation(cli):
    cli.encode({"a.md": (rule := "The museum was not built in 1871.")})
    asked = "query", "When was the museum built?", "-q", "--min-confidence"
    assert cli(*asked, "0").stdout == "1871\n"
    assert cli(*asked, "0.01").stdout == f"{rule}\n"


def test_a_rule_a_command_and_a_wrapped_name_are_given_whole(cli):
    cli.encode(
        {
            "lease.md": "Tenants must not:\n\n1. Keep a dog.\n2. Paint the walls.\n3. Sublet it.",
            "jobs.md": "Old jobs are purged with `zed purge --older-than 30d --dry-run`.",
            "drills.md": "The fire drills are held in May, and are organised by Ada\nLovelace.",
        }
    )
    for deed in ("keep a dog", "paint the walls", "sublet it"):
        said = cli("query", f"Can I {deed}?", "-q", "--min-confidence", "0").stdout
        assert said.removeprefix("No. ").startswith("Tenants must not:")
    assert (
        "purge --older-than 30d --dry-run" in cli.json("query", "command to purge jobs")["answer"]
    )
    assert cli.json("query", "Who organises the fire drills?")["answer"] == "Ada\nLovelace"


def test_steps_that_outrun_their_chunk_do_not_pass_for_all_of_them(cli):
    steps = [f"{n}. Undo screw {n} of the cover, and put it in the tray." for n in range(1, 19)]
    cli.encode({"a.md": "# Filter\n\nTo replace the filter:\n\n" + "\n".join(steps)})
    asked = "query", "How do I replace the filter?"
    answer = cli.json(*asked)
    assert f"{answer['answer']}\n{answer['continuation']['text']}".endswith("\n".join(steps))
    assert steps[-1] in cli(*asked).stdout
    assert "goes on at a.md:" in cli(*asked, "-q").stderr


def test_a_question_gets_the_same_confidence_alone_and_in_a_batch(cli, minilm):
    cli.embedder = minilm
    cli.encode({f"{n}.txt": " ".join(sentences(4, Random(n))) for n in range(8)})
    for question in sentences(2, Random(0)):
        batch = cli("query", "--batch", "-", stdin=json.dumps({"question": question})).stdout
        assert json.loads(batch)["confidence"] == cli.json("query", question)["confidence"]


@with_builtin
def test_its_router_favours_the_chunk_that_answers(cli, minilm):
    cli.embedder = minilm
    notes = {
        "ferry.md": "The ferry leaves the pier at dawn.",
        "birds.md": "Puffins nest on the northern cliffs.",
        "boiler.md": "The boiler is serviced in October.",
    }
    cli.encode(notes)
    for question, path in [
        ("Where do the puffins nest?", "birds.md"),
        ("When is the ferry?", "ferry.md"),
    ]:
        sources = cli.json("query", question, "--weighting", "router")["sources"]
        assert len(sources) == 3
        assert sum(source["weight"] for source in sources if source["path"] == path) > 0.8


def test_a_follow_up_about_something_else_does_not_get_the_last_answer_again(cli, minilm):
    cli.embedder = minilm
    cli.encode({"a.txt": "The cat is called Miso.", "b.txt": "The dog is called Rex."})
    lines = "what is the cat called\nand the dog?\n/new\nwhat is the cat called\nand the horse?"
    printed = cli("chat", "--json", stdin=lines).stdout
    cat, dog, _, horse = (json.loads(line)["answer"] for line in printed.splitlines())
    assert (cat, "Miso" in dog, horse) == ("Miso", False, "")


def test_a_page_adds_under_a_thousand_bytes_a_token_and_a_dry_run_says_so(cli):
    cli.encode({"first.txt": "The prefix's state is stored once, with this."})
    before = cli.json("status")["bytes"]["states"]
    write_files(cli.folder, {"docs/page.txt": " ".join(sentences(70, Random(0)))})
    planned, done = cli("encode", "--dry-run").stderr, cli("encode", "--json")
    [size] = (line for line in planned.splitlines() if "will take" in line)
    assert size in done.stderr
    assert cli.json("status")["bytes"]["states"] - before < 1000 * json.loads(done.stdout)["tokens"]
    cli("check", "--deep")


@pytest.mark.parametrize("model", READERS[:1])
def test_the_135m_keeps_to_that_with_the_state_of_its_prefix_too(cli):
    write_files(cli.folder, {"page.txt": " ".join(sentences(70, Random(0)))})
    done = cli.json("encode", "page.txt", "--model", cli.model, "--embedder", "none")
    assert cli.json("status")["bytes"]["states"] < 1000 * done["tokens"]
