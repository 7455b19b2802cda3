"""A passage is found by its headings, its file's name and exact names, and in any script."""

import pytest
from support import Cli, json_lines, write_files

from statecache.model.folder import find_model


def notes(subject, count=12):
    return "\n\n".join(f"Note {n} on the {subject} says that all is well." for n in range(count))


def best(cli, question, *options):
    return cli.json("search", question, "-k", "1", *options)["sources"][0]


HIRE = "\n\n".join(
    f"# {thing}\n\n{notes('stock')}\n\n## Deposit\n\n{notes('till')}\n\nIt is {price} euros."
    for thing, price in (("Kayaks", 200), ("Tents", 50))
)
TITLED = {
    "page.html": "<title>Harbour dues</title><h2>Boats <a href='#boats'>¶</a></h2><p>Pay at noon.",
    "front.md": "---\ntitle: Fog signals\n---\n# Fog signals\n\nHorn\n----\n\nSound it twice.",
    "rows.jsonl": json_lines({"title": "Lighthouse", "text": "It was lit in 1871."}),
    "guide.rst": "=====\nTides\n=====\n\nNeaps\n-----\n\nThey come each fortnight.",
}


@pytest.mark.parametrize(
    ("question", "heading", "line", "text"),
    [
        ("harbour dues", "Harbour dues > Boats", None, "## Boats ¶\n\nPay at noon."),
        ("fog", "Fog signals > Horn", 4, "# Fog signals\n\nHorn\n----\n\nSound it twice."),
        ("lighthouse", "Lighthouse", 1, "It was lit in 1871."),
        ("neaps", "Tides > Neaps", 1, TITLED["guide.rst"]),
    ],
)
def test_a_chunk_carries_its_title_and_headings_and_keeps_its_own_text(
    cli, question, heading, line, text
):
    cli.encode(TITLED)
    found = best(cli, question)
    assert (found["heading"], found["line"], found["text"]) == (heading, line, text)
    assert cli.json("show", found["id"])["chunks"][0]["heading"] == heading
    assert heading in cli("show", found["id"]).stdout


def test_the_same_words_under_other_headings_are_told_apart_by_search_and_by_the_model(cli):
    cli.encode({"hire.md": HIRE, "other.md": "Nothing heads this."}, "--chunk-tokens", "96")
    assert best(cli, "heads")["heading"] is None
    tokenizer = find_model(str(cli.model)).tokenizer
    for options in ([], ["--compose", "concat"]):
        answer = cli.json("query", "Tents deposit in euros", "-k", "1", "--trace", *options)
        [source], [tokens] = answer["sources"], answer["trace"]["chunk_tokens"]
        assert source["text"].endswith("It is 50 euros.")
        assert HIRE.splitlines()[source["line"] - 1] == source["text"].splitlines()[0]
        assert tokenizer.decode(tokens).startswith(f"Tents > Deposit\n{source['text']}")
    assert max(chunk["tokens"] for chunk in cli.json("show", "hire.md")["chunks"]) <= 96


def test_a_state_made_on_a_miss_is_the_one_that_encode_makes(cli):
    def logprobs(store, *options):
        cli.encode({"hire.md": HIRE}, "--codec", "fp32", "--store", store, *options)
        answer = cli.json("query", "deposit?", "--trace", "--precision", "fp32", "--store", store)
        return dict(answer["trace"]["first_logprobs"][:5])

    stored = logprobs("stored", "--precision", "fp32")
    assert logprobs("missed", "--max-state-size", "0") == pytest.approx(stored, abs=1e-3)


def test_a_command_keeps_its_lead_in_and_a_row_its_header(cli):
    command = "To rebuild the index, run:\n\n```sh\n# as its own user\ntool index --all\n```"
    rows = "".join(f"| Unit {n} | {n} |\n" for n in range(80))
    files = {
        "fence.md": f"# Upkeep\n\n{notes('pump')}\n\n{command}\n\n{notes('mast')}",
        "table.md": f"| Name | Draught |\n|---|---|\n{rows}| Petrel | 2 |",
    }
    cli.encode(files, "--chunk-tokens", "128")
    assert command in best(cli, "rebuild the index")["text"]
    assert {chunk["heading"] for chunk in cli.json("show", "fence.md")["chunks"]} == {"Upkeep"}
    assert best(cli, "Petrel")["heading"] == "| Name | Draught |"


def test_a_file_is_found_by_its_name_and_a_new_name_needs_no_model_work(cli, tiny_embedder):
    cli.embedder, words = tiny_embedder, ("--retriever", "bm25")
    text, docs = "Ask for Noor, and bring the blue folder.", cli.folder / "docs"
    cli.encode({"Lisbon trip.md": text, "moorings/index.md": "Pay.", "TideTables.txt": "Wait."})
    assert cli.paths("Lisbon", *words) == ["Lisbon trip.md"]
    assert cli.paths("moorings", *words) == ["moorings/index.md"]
    assert cli.paths("tide table", *words) == ["TideTables.txt"]
    [index] = cli.store.glob("index-*")

    (docs / "Lisbon trip.md").rename(docs / "Porto.md")
    write_files(docs, {"Braga.md": text})
    assert cli.json("encode")["chunks"]["encoded"] == 0
    assert [*cli.store.glob("index-*")] == [index]
    assert cli.paths("Lisbon", *words) == []
    assert best(cli, "Porto", *words)["text"] == best(cli, "Braga", *words)["text"] == text

    cli("rm", "docs/Braga.md")
    assert cli.paths("Braga", *words) == []
    assert cli.paths("Porto", *words) == ["Porto.md"]
    cli("check", "--deep")


def test_an_edit_encodes_only_its_own_section(cli):
    parts = [f"## Part {n}\n\n{notes(f'boat {n}', 3)}" for n in range(20)]
    cli.encode({"log.md": "\n\n".join(["# Log", *parts])})
    parts[7:8] = [parts[7] + " It leaks.", "## New\n\nA part was added."]
    assert cli.encode({"log.md": "\n\n".join(["# Log", *parts])})["chunks"]["encoded"] == 2


NAMES = {
    "max_state_size": "The max state size is the size of a state at its max.",
    "--dry-run": "A dry run is dry: run a dry-run, or give --dry-run-all.",
    "1.2.10": "Releases 1.2.10.1, 2.1.10 and 10.2.1 came after 1.2.",
    "v3.4.5": "Release 3.4 took 5 days, and v3.4.50 took 3.",
    "E1042": "The errors E1043 and E10420.",
    "-V": "Give -v, as in V and V.",
}
SPELLINGS = {
    "hindi": ("हिन्दी", "यह किताब हिन्दी में है।", "हिना ने नदी देखी, हानि दो।"),
    "hindi vowels": ("दिन", "आज अच्छा दिन है।", "दान और दीन।"),
    "tamil": ("படம்", "இது ஒரு படம் ஆகும்.", "இது பாடம் ஆகும்."),
    "dotted": ("istanbul", "We flew to İSTANBUL.", None),
    "dotted asked": ("İzmir", "We sailed to Izmir.", None),
    "dotless": ("Diyarbakir", "We drove to Diyarbak\u0131r.", None),
    "two accents": ("Viet", "Tiếng Việt.", None),
    "decomposed": ("Nguyễn", "Ask for Nguye\u0302\u0303n.", None),
    "arabic vowels": ("كتاب", "هذا كِتَابٌ جديد", None),
    "arabic vowels asked": ("مَدْرَسَة", "هذه مدرسة كبيرة", None),
    "hebrew": ("שלום", "שָׁלוֹם", None),
    "after an emoji": ("hazard", "\u26a0\ufe0fHazard", None),
}


@pytest.fixture(scope="module")
def stocked(tmp_path_factory, tiny_model, tiny_embedder, forker):
    """More texts repeat each name's parts than a retriever proposes."""
    cli = Cli(tmp_path_factory.mktemp("names"), tiny_model, embedder=tiny_embedder, forker=forker)
    texts = [f"{notes('mast', 3)} See {name.removeprefix('v')}." for name in NAMES]
    texts += [f"{parts} {'!' * n}" for parts in NAMES.values() for n in range(50)]
    texts += [text for _, *pair in SPELLINGS.values() for text in pair if text]
    rows = json_lines(*({"text": text} for text in texts))
    cli.encode({"rows.jsonl": rows}, "--max-state-size", "0")
    return cli


@pytest.mark.parametrize("retriever", ["bm25", "hybrid"])
@pytest.mark.parametrize("name", NAMES)
def test_an_exact_name_ranks_before_its_parts(stocked, name, retriever):
    found = best(stocked, f"What is {name}?", "--retriever", retriever)
    assert found["text"].endswith(f"See {name.removeprefix('v')}.")


@pytest.mark.parametrize("case", SPELLINGS)
def test_a_word_is_found_whole_with_or_without_its_optional_marks(stocked, case):
    question, text, _ = SPELLINGS[case]
    sources = stocked.json("search", question, "--retriever", "bm25")["sources"]
    assert [source["text"] for source in sources] == [text]
