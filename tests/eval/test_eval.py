"""`eval` on the command line."""

import csv
import gzip
import json
import shutil
from itertools import chain

import pytest
from support import contents, json_lines, write_files

from statecache.eval.results import Calibration
from statecache.eval.tasks import TASKS
from statecache.eval.tasks.own import Own
from statecache.eval.tasks.task import Sampler

# With span decoding, a paragraph of one word forces the answer: right, half right, not found.
PARAGRAPHS = [
    ("Ferry", "=ferry?", ["Ferry", "a boat"]),
    ("Puffin", "puffin?", ["@puffin chick"]),
    ("Granite", " +basalt?", ["Granite"]),
]


def scores(row):
    return row["scores"]["f1"]["mean"], row["scores"]["exact_match"]["mean"], row["recall"]


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_eval_prints_a_table_and_writes_its_files(cli):
    rows = ({"context": c, "qas": [{"question": q, "answers": a}]} for c, q, a in PARAGRAPHS)
    write_files(cli.folder, {"squad/dev.jsonl.gz": gzip.compress(json_lines(*rows).encode())})
    shutil.copytree(cli.model, cli.folder / "=model")
    options = ("--model", "=model", "--embedder", "none", "--compose", "soup,concat", "-k", "1,2")
    printed = cli("eval", "squad", "--data", ".", *options, "-o", "out").stdout.splitlines()
    assert printed[3].split()[:3] == ["soup", "1", "55.6"]
    assert max(map(len, printed)) <= 80
    assert not cli.store.exists()

    result = json.loads((cli.folder / "out/squad.json").read_text())
    table = read_csv(cli.folder / "out/squad.csv")
    assert result["varied"] == ["compose", "k"]
    assert [row["compose"] + row["k"] for row in table] == ["soup1", "soup2", "concat1", "concat2"]
    for row, flat in zip(result["rows"], table, strict=True):
        assert scores(row) == pytest.approx(((100 + 200 / 3) / 3, 100 / 3, 100 / 3))
        assert (flat["model"], float(flat["f1_high"])) == ("'=model", row["scores"]["f1"]["high"])
    assert "compose=concat" in (cli.folder / "out/squad.svg").read_text()

    examples = read_csv(cli.folder / "out/squad-examples.csv")[:3]
    assert [(row["question"], row["wanted"], row["given"]) for row in examples] == [
        ("'=ferry?", "Ferry", "Ferry"),
        ("puffin?", "'@puffin chick", "Puffin"),
        ("' +basalt?", "Granite", ""),
    ]


@pytest.mark.parametrize(
    ("varied", "first_column"),
    [
        (["--compose=picaso-r,soup", "--set=min_confidence=0,0.1", "-k1,2"], "compose"),
        (
            ["--set=template=['{question} Say it in a few plain words, no more.', '{question}']"],
            "row",
        ),
    ],
    ids=["split", "numbered"],
)
def test_a_wide_table_fits_80_columns_and_loses_none(cli, toy_data, varied, first_column):
    options = ("--model", cli.model, "--embedder=none", "--limit=2", "--max-tokens=1")
    printed = cli("eval", "squad", "--data", toy_data, *options, *varied).stdout
    assert max(map(len, printed.splitlines())) <= 80
    headers = [table.splitlines()[0].split() for table in printed.split("\n\n")[1:]]
    assert {header[0] for header in headers} == {first_column}
    assert len(headers) >= 4
    assert {"exact", "contains", "recall", "gold", "read", "index"} <= {*chain(*headers)}


def test_own_questions_are_put_to_the_users_store_which_stays_as_it_was(cli):
    cli.encode({f"{text}.txt": text for text, _, _ in PARAGRAPHS})
    rows = [
        {"question": "ferry?", "answer": "ferry", "path": "F*"},
        {"question": "puffin?", "answers": ["puffin chick"]},
        {"question": "granite?", "answer": "granite", "path": "Ferry.txt"},
    ]
    write_files(cli.folder, {"own.json": json_lines(*rows)})
    before = contents(cli.store)
    [row] = cli.json("eval", "own", "--data", "own.json", "--store", cli.store)["rows"]
    assert scores(row) == pytest.approx(((200 + 200 / 3) / 3, 200 / 3, 100 / 3))
    assert row["scores"]["right"]["mean"] == pytest.approx(200 / 3)
    assert row["encoded_tokens_per_s"] is None
    assert row["state_bytes"] == cli.json("status")["bytes"]["states"]
    assert contents(cli.store) == before
    assert "would replace" in cli.fails("eval", "own", "--data", "own.json", "-o", ".", exit=2)


def test_own_questions_are_right_wrong_or_declined(cli):
    cli.encode({f"{text}.txt": text for text in ("Ferry", "Puffin", "No", "Nobody")})
    passages = [{"file": "Ferry.txt", "text": "Ferry"}, {"file": "Puffin.txt", "text": "Puffin"}]
    earlier = [{"question": "Who?", "answer": "Nobody"}]
    rows = [  # a question retrieves the chunk of its word, and that is its answer
        ("ferry?", "fact", {"must": [["boat", "`FERRY`"]], "file": "a", "evidence": "Ferry"}),
        ("ferry?", "fact", {"must": [["ferry"], ["puffin"]], "passages": passages}),
        ("basalt?", "fact", {"must": [["ferry"]], "passages": passages[:1], "history": earlier}),
        ("no?", "yes-no", {"must": [["no"]], "answer": "no", "evidence": "No"}),
        ("nobody?", "yes-no", {"must": [["no"]], "evidence": "Nobody"}),
        ("puffin?", "unanswerable", {"must": [], "file": None, "evidence": None}),
        ("basalt?", None, {"answer": None}),
        ("basalt?", None, {"answers": []}),
    ]
    lines = json_lines(*({"question": q, "kind": kind, **rest} for q, kind, rest in rows))
    write_files(cli.folder, {"own.jsonl": lines})
    command = ("eval", "own", "--data", "own.jsonl", "--set", "min_confidence=0,1")
    result = cli(*command, "-o", "out")
    assert max(map(len, result.stdout.splitlines())) <= 80
    words = [line.split() for line in result.stdout.splitlines()]
    assert ["yes-no", "0.0", "2", "50.0", "50.0", "0.0"] in [line[:6] for line in words]

    row, strict = json.loads((cli.folder / "out/own.json").read_text())["rows"]
    means = [{name: it["mean"] for name, it in each["scores"].items()} for each in (row, strict)]
    assert means == [
        pytest.approx(
            {"right": 40, "wrong": 37.5, "declined": 20, "declined_unanswerable": 200 / 3}
        ),
        {"right": 0, "wrong": 0, "declined": 100, "declined_unanswerable": 100},
    ]
    assert (row["unanswerable"], row["recall"], row["recall_at_5"]) == (3, 60, 60)
    assert row["kinds"]["fact"]["scores"] == pytest.approx(
        dict.fromkeys(("right", "wrong", "declined"), 100 / 3)
    )
    assert (strict["difference"]["mean"], strict["calibration"]) == (-40, None)
    given = [it for it in read_csv(cli.folder / "out/own-examples.csv") if it["given"]]
    expected = Calibration.of([float(it["confidence"]) for it in given], [100, 0, 100, 0, 0])
    assert row["calibration"]["error"] == pytest.approx(expected.error)


def test_the_first_five_sources_are_the_best_five_in_any_order(cli):
    cli.encode({f"{n}.txt": "Ferry" + " sails" * n + f" to pier {n}." for n in range(7)})
    rows = ({"question": "ferry?", "answer": "x", "evidence": f"to\npier {n}"} for n in (0, 1, 6))
    write_files(cli.folder, {"own.jsonl": json_lines(*rows)})
    options = ("-k7", "--max-tokens=1", "--weighting=uniform", "--set=order=best-last,best-first")
    for row in cli.json("eval", "own", "--data", "own.jsonl", *options)["rows"]:
        assert (row["recall"], row["recall_at_5"]) == pytest.approx((100, 200 / 3))


@pytest.mark.parametrize(
    ("row", "reply", "is_right"),
    [
        ({"must": [["run `make all`"], ["root"]]}, "As **root**, run\n  make all.", True),
        ({"must": [["ferry"]]}, "word " * 79 + "ferry", True),
        ({"must": [["ferry"]]}, "word " * 80 + "ferry", False),
        ({"must": [["no"]], "kind": "yes-no"}, "No. Authors may not merge.", True),
        ({"must": [["no"]], "kind": "yes-no"}, "No-one knows.", False),
        ({"answer": "no"}, "Yes. There is no limit.", False),
        ({"answer": 1871}, "Built in 1871.", True),
        ({"answer": 1871}, "18715", False),
        ({"answer": 1250}, "€1,250 a year", True),
        ({"answer": "$12,505"}, "$125.05", False),
        ({"answer": "18 degrees"}, "-18 degrees", False),
        ({"answer": "5 days"}, "in 3-5 days", True),
    ],
)
def test_what_makes_a_reply_right(tmp_path, row, reply, is_right):
    write_files(tmp_path, {"own.jsonl": json_lines({"question": "?", **row})})
    [example] = Own().load(tmp_path / "own.jsonl", Sampler(0, None)).examples
    assert Own().is_right(example, reply) == is_right


def test_a_published_task_always_answers_unless_the_user_says_otherwise(cli, toy_data):
    model = shutil.copytree(cli.model, cli.folder / "shy")
    write_files(model, {"statecache.toml": "min_confidence = 1.0"})
    options = ("--model", model, "--embedder=none", "--limit=2")
    command = ("eval", "squad", "--data", toy_data, *options)
    assert cli.json(*command)["rows"][0]["scores"]["declined"]["mean"] == 0
    cli.env = {"STATECACHE_MIN_CONFIDENCE": "1"}
    [row] = cli.json(*command)["rows"]
    assert (row["scores"]["declined"]["mean"], row["scores"]["f1"]["mean"]) == (100, 0)
    assert row["calibration"] is None


def test_eval_names_what_is_wrong_with_its_data(cli):
    rows = json_lines({"question": "a", "answer": "b"}, {"question": "c"})
    write_files(cli.folder, {"bad.jsonl": rows, "empty.jsonl": ""})
    assert "bad.jsonl:2" in cli.fails("eval", "own", "--data", "bad.jsonl", exit=1)
    assert "no example" in cli.fails("eval", "own", "--data", "empty.jsonl", exit=1)
    assert "dev-v1.1.json" in cli.fails("eval", "squad", "--data", ".", exit=1)


def test_the_help_lists_the_tasks_and_imports_no_numpy(cli):
    result = cli("eval", "--help", python=("-X", "importtime", "-m", "statecache"))
    assert [task for task in TASKS if f"\n  {task} " not in result.stdout] == []
    assert "numpy" not in result.stderr


def test_calibration_sets_confidence_against_f1_bin_by_bin():
    found = Calibration.of([1.0, 0.9, 0.35, 0.05], [100, 50, 0, 25])
    assert found.error == pytest.approx((0.4 + 0.35 + 0.2) / 4)
    assert found.confident_half == 75


def test_squad_can_ask_casually_and_from_the_gold_chunk_alone(cli):
    context = "The ferry leaves Oban at dawn. " * 6 + "Puffins nest on the ferry in May."
    qas = [{"question": "Which Ferry leaves Oban?", "answers": ["in May"]}]
    write_files(cli.folder, {"reddit.jsonl": json_lines({"context": context, "qas": qas})})
    options = ("--model", cli.model, "--embedder=none", "--chunk-tokens=40", "-k1", "-o", "out")
    parameters = ("--set=domain=reddit", "--set=casual=true", "--set=gold_only=false,true")
    rows = cli.json("eval", "squad", "--data", "reddit.jsonl", *options, *parameters)["rows"]
    assert [(row["recall"], row["chunks"]) for row in rows] == [(0, 1), (100, 1)]
    assert "which ferry leaves oban," in (cli.folder / "out/squad-examples.csv").read_text()
    assert "calibration_confident_half" in (cli.folder / "out/squad.csv").read_text()


@pytest.mark.slow
def test_the_builtin_model_answers_squad_from_its_states(cli, public_data, minilm):
    options = ("--data", public_data, "--model=builtin", "--limit=1000", "--compose=picaso-r,none")
    process = cli.start("eval", "squad", *options, "--json")
    composed, without = (scores(row)[0] for row in json.loads(process.communicate()[0])["rows"])
    assert composed > max(38, 2 * without)


@pytest.mark.slow
def test_int8_weights_cost_the_builtin_model_at_most_half_a_point(cli, public_data):
    options = ("--data", public_data, "--model=builtin", "--limit=2000", "--embedder=none")
    engines = ("--backend=native", "--set=precision=fp32,int8")
    process = cli.start("eval", "squad", *options, *engines, "--json")
    exact, rounded = (scores(row)[0] for row in json.loads(process.communicate()[0])["rows"])
    assert exact > 20
    assert exact != rounded  # or one precision served for both
    assert rounded >= exact - 0.5
