"""The flags of an unattended `encode`."""

import json
import os

import pytest
from support import contents, json_lines, substance, write_embedder, write_files, write_model

from statecache.corpus import sandbox
from statecache.corpus.readers import read_file
from statecache.ingest.encode import encode
from statecache.model import folder
from statecache.progress import SILENT
from statecache.settings.overrides import Overrides

FERRY, PUFFINS = "The ferry leaves at dawn.", "The puffins eat sand eels."
ROWS = {"r.jsonl": json_lines(*({"text": f"The boat {number}."} for number in range(3)))}


def test_night_after_night_a_time_limit_loses_nothing_and_the_job_ends(cli, tiny_embedder):
    cli.embedder = tiny_embedder
    files = ROWS | {"a.txt": FERRY, "b.jsonl": "oops"}
    nights = [cli.encode(files, "--max-time", "0", exit=4)]
    while not nights[-1]["finished"]:
        result = cli("encode", "--max-time", "0s", "--strict", "--json", exit=None)
        nights.append(json.loads(result.stdout))
        assert result.returncode == (3 if nights[-1]["finished"] else 4)
        assert len(nights) < 20
    assert sum(night["documents"]["added"] for night in nights) == 4
    assert [night["chunks"]["encoded"] for night in nights[-4:]] == [1, 1, 1, 1]
    cli.encode({}, "--store", "fresh", exit=3)
    assert substance(cli.store) == substance(cli.folder / "fresh")


def test_a_run_that_is_out_of_time_still_stops_serving_what_was_deleted(cli):
    cli.encode({"a.txt": FERRY, "z/old.txt": PUFFINS})
    (cli.folder / "docs/z/old.txt").unlink()
    cli.encode(ROWS, "--max-time", "0", exit=4)
    assert cli.paths("puffins") == []


def test_a_known_failure_counts_only_under_strict(cli):
    cli.encode({"a.txt": FERRY, "b.jsonl": "oops"}, exit=3)
    assert cli("encode", "-q").stderr == ""
    cli("encode", "--strict", exit=3)
    write_files(cli.folder, {"statecache.toml": "strict = true"})
    cli("encode", exit=3)


def test_a_dry_run_foretells_the_run_and_changes_nothing(cli):
    write_files(cli.folder / "docs", {"a.txt": FERRY})
    options = "--model=builtin", "--embedder=none", "--dry-run"
    assert cli.json("encode", "docs", *options)["chunks"]["pending"] == 1
    assert not cli.store.exists()

    cli.encode({"b.txt": PUFFINS})
    (cli.folder / "docs/a.txt").unlink()
    before = contents(cli.store)
    foretold = cli.encode(ROWS, "--dry-run", "--stamp", "stamp")
    assert cli.json("encode", "--dry-run", "--rebuild", "--codec=fp32")["chunks"]["pending"] == 4
    assert contents(cli.store) == before
    assert not (cli.folder / "stamp").exists()
    real = cli.json("encode")
    assert foretold["documents"] == real["documents"]
    assert foretold["chunks"]["pending"] == real["chunks"]["encoded"] == 3


def test_the_stamp_moves_when_the_contents_do_and_only_then(cli):
    stamp = cli.folder / "stamp"

    def moves(files=()):
        before = stamp.exists() and stamp.stat().st_mtime_ns
        cli.encode(dict(files), "--stamp", stamp)
        return stamp.stat().st_mtime_ns != before

    assert moves({"a.txt": FERRY, "b.txt": PUFFINS})
    assert not moves()
    assert not moves({"a.txt": FERRY, "picture.png": "x"})
    cli("gc")
    assert not moves()
    assert moves({"a.txt": "The ferry is cancelled."})
    cli("rm", "b.txt")
    assert moves()
    stamp.unlink()
    assert moves()
    assert "does not exist" in cli.fails("encode", "--stamp", "nowhere/stamp", exit=1)


def test_a_rebuild_equals_a_fresh_build_and_keeps_the_states_that_still_fit(cli, tiny_embedder):
    cli.encode({"short.txt": "The end.", "long.txt": f"{FERRY}\n\n{PUFFINS}"})
    options = {"--model": cli.model, "--embedder": "none"}
    other_model = write_model(cli.folder / "other", seed=1, bos=True)
    changes = [
        ("--chunk-tokens", "20", 2),
        ("--embedder", tiny_embedder, 0),
        ("--embedder", write_embedder(cli.folder / "embedder", cli.model, seed=1), 0),
        ("--codec", "fp16", 3),
        ("--embedder", "none", 0),
    ]
    for step, (flag, value, encoded) in enumerate([*changes, ("--model", other_model, 2)]):
        assert "--rebuild" in cli.fails("encode", flag, value, exit=6)
        assert cli.json("encode", "--rebuild", flag, value)["chunks"]["encoded"] == encoded
        assert cli.json("encode", "--rebuild", flag, value)["tokens"] == 0
        options[flag] = value
        if flag == "--model":  # which brings its own chunk size
            del options["--chunk-tokens"]
        fresh = cli.folder / f"fresh-{step}"
        cli("encode", "docs", "--store", fresh, *(f"{k}={v}" for k, v in options.items()))
        assert substance(cli.store) == substance(fresh)


def test_builtin_means_the_stores_own_copy_until_a_rebuild(cli, monkeypatch):
    (cli.folder / "builtin").symlink_to(cli.model)  # as an earlier release had it
    monkeypatch.setattr(folder, "ASSETS", cli.folder)
    docs = write_files(cli.folder / "docs", {"a.txt": FERRY})
    overrides = Overrides({"model": "builtin", "embedder": "none", "device": "cpu"})
    encode(cli.store, [docs], overrides, SILENT)
    [old] = (cli.store / "models").iterdir()
    assert cli.json("encode", "--model", "builtin")["tokens"] == 0
    assert cli.json("query", "ferry?")["sources"][0]["cached"]
    assert cli.json("encode", "--rebuild")["chunks"]["encoded"] == 1
    assert not old.exists()
    cli("check", "--deep")


def test_a_file_that_changes_while_it_is_read_is_read_again(cli, monkeypatch):

    def read_then_edit(path, *arguments, **options):
        yield from read_file(path, *arguments, **options)
        path.write_text(FERRY.replace("dawn", "dusk"))

    cli.encode({"a.txt": PUFFINS})
    write_files(cli.folder, {"docs/a.txt": FERRY})
    monkeypatch.setattr(sandbox, "read_file", read_then_edit)
    encode(cli.store, [], Overrides(), SILENT)
    assert cli.json("search", "dawn")["sources"][0]["stale"]
    cli("encode")
    assert (cli.paths("dawn"), cli.paths("dusk")) == ([], ["a.txt"])


def test_a_stale_source_comes_with_a_hint(cli):
    cli.encode({"a.txt": FERRY})
    os.truncate(cli.folder / "docs/a.txt", 3)
    shown = cli("query", "ferry?")
    assert "a.txt:1 (changed since)" in shown.stdout
    assert "run `statecache encode`" in shown.stderr
    (cli.folder / "docs/a.txt").unlink()
    assert "a.txt:1 (gone since)" in cli("search", "ferry").stdout
    assert cli.json("ls")["files"][0]["stale"]


@pytest.mark.parametrize(
    "option", ["--max-time=soon", "--wait=-1", "--max-state-size=20X", "--exclude=#"]
)
def test_a_bad_value_is_a_usage_error(cli, option):
    cli.encode({"a.txt": FERRY})
    assert option.split("=")[1] in cli.fails("encode", option, exit=2)
