import os
import shutil
from random import Random

import pytest
from safetensors import safe_open
from support import TINY, contents, edit_tensors, json_lines, write_files, write_model

from statecache.sample import SAMPLE_CORPUS

FERRY, PUFFINS = "The ferry leaves at dawn.", "Puffins eat sand eels."
BINARY = Random(0).randbytes(2000)


def nonzero(counts):
    return {name: count for name, count in counts.items() if count}


def everything(cli, *options):
    """Each text of the store that has the word "the", with its place."""
    sources = cli.json("search", "the", "-k", "1000", *options)["sources"]
    return sorted((s["path"], s["line"], s["id"], s["text"], s["cached"]) for s in sources)


def test_reads_text_markdown_code_and_json_lines(cli):
    rows = json_lines({"id": 7, "title": "Rats", "text": "The rats left.", "year": 1999})
    files = {
        "a.txt": FERRY,
        "b/c.MD": "# The birds\n\n" + PUFFINS,
        "d.py": "the = 1",
        "e.jsonl": "\n" + rows,
    }
    result = cli.encode(
        files | {"README": "The end.", "f.png": b"\x89PNG", ".hidden.txt": "The secret"}
    )
    assert nonzero(result["documents"]) == {"added": 5, "ignored": 1}
    assert nonzero(result["chunks"]) == {"total": 5, "encoded": 5}
    assert result["tokens"] > 0
    [row] = cli.json("search", "rats")["sources"]
    assert (row["root"], row["path"], row["line"]) == (str(cli.folder / "docs"), "e.jsonl", 2)
    assert row["metadata"] == {"id": 7, "title": "Rats", "year": 1999}


def test_says_where_the_store_is_and_what_the_states_will_take(cli):
    write_files(cli.folder, {"a.txt": FERRY})
    result = cli("encode", "a.txt", "--model", cli.model, "--embedder", "none")
    size = cli.json("status")["bytes"]["states"]
    assert result.stderr.splitlines() == [
        f"adding {cli.folder / 'a.txt'} to the store {cli.store}",
        f"the states of 1 chunk will take {size / 1000:.3g} kB",
    ]
    again = cli("encode", "-q")
    assert again.stdout == again.stderr == ""


@pytest.mark.parametrize(("codec", "dtype"), [("fp32", "F32"), ("fp16", "F16"), ("auto", "I8")])
def test_shards_are_safetensors_that_describe_themselves(cli, codec, dtype):
    cli.encode({"a.txt": FERRY}, "--codec", codec)
    [path] = (cli.store / "shards").iterdir()
    assert path.stat().st_mode == (cli.store / ".gitignore").stat().st_mode != 0o100600
    shard = safe_open(path, "numpy")
    parts = {name.split("/")[1]: shard.get_slice(name) for name in shard.keys()}  # noqa: SIM118
    assert (parts["ssm"].get_dtype(), parts["log_decay"].get_dtype()) == (dtype, "F32")
    assert parts["conv"].get_shape() == [TINY.layers, TINY.mamba2.channels, 3]
    assert shard.metadata()["codec"] == cli.json("status")["codec"]


def test_chunks_keep_to_the_limit_and_know_their_lines(cli):
    text = (SAMPLE_CORPUS / "seabirds.md").read_text()
    cli.encode({"a.md": text.replace("\n", "\r\n")}, "--chunk-tokens", "70")
    answer = cli.json("query", "the", "-k", "50", "--trace")
    assert len(answer["sources"]) > 5
    assert max(map(len, answer["trace"]["chunk_tokens"])) <= 70
    for source in answer["sources"]:
        assert text[: text.index(source["text"])].count("\n") + 1 == source["line"]


def test_a_second_run_encodes_only_what_changed(cli):
    long = (SAMPLE_CORPUS / "history.md").read_text()
    first = cli.encode({"long.md": long, "a.txt": FERRY, "b.txt": PUFFINS}, "--chunk-tokens", "80")
    (cli.folder / "docs/a.txt").touch()
    second = cli.json("encode")
    assert (nonzero(second["documents"]), second["tokens"]) == ({"unchanged": 3}, 0)

    (cli.folder / "docs/a.txt").rename(cli.folder / "docs/moved.txt")
    (cli.folder / "docs/b.txt").unlink()
    third = cli.encode({"long.md": long.replace("1978", "1979")})
    assert nonzero(third["documents"]) == {"added": 1, "changed": 1, "removed": 2}
    assert nonzero(third["chunks"])["encoded"] == 1
    assert third["chunks"]["total"] == first["chunks"]["total"] - 1
    assert cli.paths("puffins 1978") == []


def test_an_edit_that_keeps_size_and_mtime_is_seen(cli):
    cli.encode({"a.txt": "The cat."})
    path = cli.folder / "docs/a.txt"
    before = path.stat()
    path.write_text("The dog.")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cli.json("status")["stale"] == 1
    assert cli.json("search", "cat")["sources"][0]["stale"]
    assert cli.json("encode")["documents"]["changed"] == 1


def test_rows_are_followed_by_id_or_by_text(cli):
    rows = [{"id": "a", "text": FERRY}, {"text": PUFFINS}, {"text": PUFFINS}, {"text": "The end."}]
    cli.encode({"r.jsonl": json_lines(*rows)})
    result = cli.encode(
        {"r.jsonl": json_lines({"text": "New."}, *rows[1:3], {"id": "a", "text": "Late."})}
    )
    assert nonzero(result["documents"]) == {"added": 1, "changed": 1, "removed": 1, "unchanged": 2}
    assert cli.json("search", "late")["sources"][0]["line"] == 4


def test_files_as_people_save_them_are_decoded_or_skipped_by_name(cli):
    text = "The café opens at nine \u2013 the baker\u2019s bread sells out before ten."
    text += "\nIt is closed on Mondays."
    encodings = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252")
    good = {f"{name}.txt": text.replace("\n", "\r\n").encode(name) for name in encodings}
    row = '{"text": "The naïve row", "n": NaN}\r\n'
    good |= {f"{name}.jsonl": row.encode(name) for name in encodings[:4]}
    write_files(cli.folder / "docs", good | {"bin.txt": BINARY, "empty.txt": ""})
    os.mkfifo(cli.folder / "docs/pipe.txt")
    (cli.folder / "docs/loop").symlink_to(".")
    cli.env = {"LC_ALL": "C"}

    result = cli("encode", "docs", "--model", cli.model, "--embedder", "none", exit=3)
    assert "bin.txt: it is not text" in result.stderr
    assert "empty.txt: it holds no text" in result.stderr
    assert [hit[3] for hit in everything(cli)] == [text, "The naïve row"]
    known = cli.json("encode")  # reported, but no longer a reason to fail
    assert nonzero(known["documents"]) == {"unchanged": 9, "ignored": 3, "failed": 1}
    assert known["failed"][0]["path"] == "bin.txt"


def test_a_broken_row_is_named_and_the_others_are_kept(cli):
    rows = [
        json_lines({"text": FERRY}),
        "{oops\n",
        "[1]\n",
        '{"body": "x"}\n',
        '{"text": "\\ud800"}\n',
    ]
    result = cli.encode({"r.jsonl": "".join(rows) + json_lines({"text": PUFFINS})}, exit=3)
    [failure] = result["failed"]
    for phrase in (
        "line 2: the row is not valid JSON",
        "line 3",
        'line 4: the row has no "text"',
        "1 more",
    ):
        assert phrase in failure["reason"]
    assert result["documents"]["added"] == 2


def test_odd_and_look_alike_names_keep_their_paths_and_share_one_state(cli):
    names = ["a b.txt", "é.txt", "e\u0301.txt", "A.txt", "a.txt", "x/a.txt", "-q.txt", "n\nl.txt"]
    names += [os.fsdecode(b"bad\x96.txt"), "'; DROP TABLE files; --.txt"]
    result = cli.encode(dict.fromkeys(names, FERRY))
    assert nonzero(result["chunks"]) == {"total": 10, "encoded": 1, "reused": 9}
    assert len(cli.paths("ferry")) == 1
    assert [cli.paths("ferry", f"--path={name}") for name in names] == [[name] for name in names]


def test_a_file_of_one_long_line_is_split(cli):
    line = " ".join(Random(0).choices(["the", "ferry", "dawn", "puffin", "eel"], k=40_000))
    assert cli.encode({"a.txt": line}, "--chunk-tokens", "2000")["chunks"]["total"] > 30


def test_a_file_past_the_limit_is_refused_by_name(cli):
    with (write_files(cli.folder / "docs", {"a.txt": FERRY}) / "huge.txt").open("wb") as file:
        file.truncate(10**12)
    assert "limit of 256 MB" in cli.encode({}, exit=3)["failed"][0]["reason"]


def test_a_source_inside_another_is_merged_into_it(cli):
    write_files(
        cli.folder, {"docs/sub/a.txt": FERRY, "docs/b.txt": PUFFINS, "docs/.c.txt": "Hidden."}
    )
    cli("encode", "docs/sub", "--model", cli.model, "--embedder", "none")
    result = cli.json("encode", "docs/b.txt", "docs", "docs/.c.txt")
    assert nonzero(result["chunks"]) == {"total": 3, "encoded": 2, "reused": 1}
    assert cli.json("status")["sources"] == [str(cli.folder / p) for p in ("docs", "docs/.c.txt")]


def test_a_store_inside_its_source_is_not_read(cli):
    write_files(cli.folder, {"docs/a.txt": FERRY})
    options = "--store=docs/store", "--model=builtin", "--embedder=none"
    result = cli.json("encode", "docs", *options)
    assert nonzero(result["documents"]) == {"added": 1}


@pytest.mark.parametrize(
    ("arguments", "exit", "phrase"),
    [
        (["docs", "nowhere"], 1, "nowhere does not exist"),
        ([""], 2, "path is empty"),
        (["empty"], 1, "nothing to read"),
        (["bin.txt"], 1, "not text"),
        (["docs", "--model", "./nowhere"], 1, "no model at"),
        (["docs", "--chunk-tokens", "0"], 2, "--chunk-tokens"),
        (["docs", "--codec", "int3"], 2, "int3"),
        (["docs", "--backend", "reference", "--precision", "int8"], 2, "int8"),
        (["docs", "--device", "cuda:99"], 2, "cuda:99"),
    ],
)
def test_bad_input_makes_no_store_and_changes_none(cli, arguments, exit, phrase):
    write_files(cli.folder, {"docs/a.txt": FERRY, "empty/blank.md": " \n", "bin.txt": BINARY})
    assert phrase in cli.fails("encode", "--embedder", "none", *arguments, exit=exit)
    assert not cli.store.exists()
    cli.encode({})
    before = contents(cli.store)
    assert phrase in cli.fails("encode", *arguments, exit=exit)
    assert contents(cli.store) == before


def test_another_model_tokenizer_or_setting_is_refused(cli):
    cli.encode({"a.txt": FERRY})
    write_files(cli.folder, {"docs/b.txt": PUFFINS, "prefix.toml": 'prefix = "Read:"'})
    weights = write_model(cli.folder / "other-weights", seed=1)
    tokenizer = write_model(cli.folder / "other-tokenizer", bos=True)
    before = contents(cli.store)
    for option in (
        ("--model", weights),
        ("--model", tokenizer),
        ("--model", "builtin"),
        ("--embedder", "any/other"),
        ("--codec", "fp16"),
        ("--chunk-tokens", "99"),
        ("--config", "prefix.toml"),
    ):
        assert "second --store" in cli.fails("encode", *option, exit=6)
    cli.fails("query", "ferry?", "--model", weights, exit=6)
    assert contents(cli.store) == before


def test_a_model_may_move_but_not_change(cli):
    cli.model = shutil.copytree(cli.model, cli.folder / "model")
    cli.encode({"a.txt": FERRY})
    moved = cli.model.rename(cli.folder / "moved")
    assert "--model" in cli.fails("query", "ferry?", exit=1)
    cli.fails("encode", SAMPLE_CORPUS, exit=1)
    assert cli.json("query", "ferry?", "--model", moved)["sources"][0]["cached"]
    assert cli.json("encode", "--model", moved)["tokens"] == 0
    cli("query", "ferry?")  # the new place is remembered
    edit_tensors(moved, lambda tensors: tensors["backbone.norm_f.weight"].fill(2))
    assert "has changed" in cli.fails("query", "ferry?", exit=6)


def test_a_state_that_is_not_finite_is_never_stored(cli):
    cli.model = write_model(cli.folder / "wild")
    edit_tensors(
        cli.model, lambda tensors: tensors["backbone.layers.0.mixer.conv1d.bias"].fill(1e30)
    )
    assert "not finite" in cli.encode({"a.txt": FERRY}, exit=1)["error"]["message"]
    assert nonzero(cli.json("status")).keys() & {"states", "pending"} == {"pending"}


@pytest.mark.parametrize("vanish", [shutil.rmtree, lambda docs: (docs / "a.txt").unlink()])
def test_a_missing_or_emptied_source_is_kept_until_it_is_forgotten(cli, vanish):
    cli.encode({"a.txt": FERRY})
    vanish(cli.folder / "docs")
    assert f"statecache rm {cli.folder / 'docs'}" in cli.fails("encode", exit=1)
    assert cli.paths("ferry") == ["a.txt"]
    assert "has no elsewhere" in cli.fails("rm", "elsewhere", exit=1)
    assert cli.json("rm", "docs") == {"documents": {"removed": 1}}
    assert cli.json("encode")["chunks"]["total"] == 0
    assert list((cli.store / "shards").iterdir()) == []


def test_with_nothing_to_do_no_model_or_array_library_is_loaded(cli, minilm):
    write_files(cli.folder, {"a.txt": "The ferry leaves at dawn."})
    arguments = ("encode", "a.txt", "--model", os.path.relpath(cli.model, cli.folder))
    cli(*arguments)
    cli.env = {"STATECACHE_DEVICE": ""}
    for command in (arguments, ["status"], ["--help"]):
        log = cli(*command, python=("-X", "importtime", "-m", "statecache")).stderr
        imported = {line.split("|")[-1].strip() for line in log.splitlines()}
        assert "typer" in imported
        assert not imported & {"numpy", "tokenizers", "rich", "huggingface_hub"}


def test_with_nothing_to_do_a_replaced_model_is_still_refused(cli):
    cli.model = write_model(cli.folder / "model")
    cli.encode({"a.txt": "The ferry leaves at dawn."})
    write_model(cli.model, seed=1)
    assert "has changed" in cli.fails("encode", exit=6)


def test_a_lost_prefix_state_is_made_again(cli):
    cli.model = write_model(cli.folder / "model", bos=True)
    cli.encode({"a.txt": "The ferry leaves at dawn."})
    tokens = cli.json("query", "ferry?")["tokens"]
    [shard] = (path for path in (cli.store / "shards").iterdir() if b"prefix/" in path.read_bytes())
    shard.unlink()
    assert cli.json("query", "ferry?")["tokens"]["read"] == tokens["read"] + 1
    cli("encode")
    assert cli.json("query", "ferry?")["tokens"] == tokens
