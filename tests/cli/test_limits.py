"""No one file can take down a run, or hold it past its time."""

import gzip
import os
import signal
import sqlite3
import sys
from random import Random

import pytest
from corpus.samples import word
from support import json_lines, sentences, substance, write_files

import statecache
from statecache.corpus import chunker, sandbox, unpack
from statecache.corpus.readers import read_file
from statecache.errors import StatecacheError
from statecache.ingest import load

FERRY = "The ferry leaves at dawn."


def spin():
    while True:
        pass


FAULTS = {
    "aborts": (os.abort, "crashed"),
    "swells": (lambda: bytearray(10**9), "ran out of memory"),
    "spins": (spin, "takes over"),
    "blocks": (signal.pause, "takes over"),
    "raises": (lambda: 1 / 0, "ZeroDivisionError"),
}


@pytest.fixture
def encode(cli, monkeypatch):
    """Here, where a file that is named after a fault has its reader commit it."""

    def faulty(path, *arguments, **options):
        with (cli.folder / "reads").open("a") as reads:
            reads.write(f"{path.stem}\n")
        if path.stem in FAULTS:
            FAULTS[path.stem][0]()
        return read_file(path, *arguments, **options)

    def run(**settings):
        (cli.folder / "reads").write_text("")
        tiny = {"model": cli.model, "embedder": "none", "store": cli.store}
        result = statecache.encode(cli.folder / "docs", **tiny, **settings)
        return result, (cli.folder / "reads").read_text().split()

    monkeypatch.setattr(sandbox, "read_file", faulty)
    return run


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a reader's memory")
def test_a_reader_that_fails_costs_one_file_once(cli, encode, monkeypatch):
    cli.encode({"a.txt": FERRY})
    usual = sandbox.Limits.for_file

    def for_file(size):
        return usual(size)._replace(processor_s=0.3) if size == 1 else usual(size)

    monkeypatch.setattr(sandbox.Limits, "for_file", for_file)
    faulty = {f"{name}.txt": "x" if name in ("spins", "blocks") else "xx" for name in FAULTS}
    write_files(cli.folder / "docs", faulty | {"z.txt": "The puffins."})
    result, _ = encode()
    assert (result.documents.added, result.chunks.encoded) == (1, 1)
    assert {failure.path for failure in result.failed if failure.new} == set(faulty)
    for failure in result.failed:
        assert FAULTS[failure.path.removesuffix(".txt")][1] in failure.reason
    again, reads = encode()
    assert (reads, [failure.new for failure in again.failed]) == ([], [False] * len(FAULTS))


def test_a_reader_that_outlasts_a_run_is_tried_again_only_by_a_longer_one(cli, encode, monkeypatch):
    cli.encode({"a.txt": FERRY})
    monkeypatch.setattr(load, "MIN_WAIT_S", 0.2)
    write_files(cli.folder / "docs", {"blocks.txt": "The puffins."})
    [failure] = encode(max_time=0)[0].failed
    assert failure.new
    assert "--max-time" in failure.reason
    again, reads = encode(max_time=0)
    assert (again.finished, again.failed[0].new, reads) == (True, False, [])
    monkeypatch.delitem(FAULTS, "blocks")
    result, _ = encode()
    assert (result.failed, result.documents.added) == ([], 1)


def test_a_file_that_is_now_refused_keeps_its_text_until_it_changes(cli, encode, monkeypatch):
    cli.encode({"a.docx": word(FERRY)})
    monkeypatch.setattr(load, "READERS_VERSION", load.READERS_VERSION + 1)
    monkeypatch.setattr(unpack, "MAX_FILE_BYTES", 10)
    for settings in ({}, {"rebuild": True, "chunk_tokens": 100}):
        result, reads = encode(**settings)
        assert (reads, result.documents.removed) == (["a"], 0)
        assert "over the limit" in result.failed[0].reason
    assert cli.paths("ferry") == ["a.docx"]
    write_files(cli.folder / "docs", {"a.docx": word("The puffins.")})
    assert "has left the store" in encode()[0].failed[0].reason
    assert not cli.json("ls")["files"][0]["documents"]


def test_a_small_file_that_swells_is_named_and_the_rest_kept(cli):
    files = {"a.txt.gz": gzip.compress(b"The end. " * 1_500_000), "b.txt": FERRY}
    result = cli.encode(files, exit=3)
    assert "swells to over 10,000,000 characters" in result["failed"][0]["reason"]
    assert result["chunks"]["encoded"] == 1


def test_a_long_document_is_taken_in_over_several_runs(cli, encode, monkeypatch):
    monkeypatch.setattr(chunker, "WHOLE_CHARS", 2000)
    monkeypatch.setattr(chunker, "PART_CHARS", 1000)
    text = ".\n\n".join(sentences(60, Random(0)))
    rows = json_lines({"text": FERRY}, {"oops": 1}, {"text": text[:2500]}, {"text": FERRY})
    write_files(cli.folder / "docs", {"long.md": text, "rows.jsonl": rows})
    options = {"max_time": 0, "max_state_size": 0}
    assert not any(encode(**options)[0].finished for _ in range(2))
    write_files(cli.folder / "docs", {"long.md": (text := f"New.\n\n{text}")})
    result = next(it for it in (encode(**options)[0] for _ in range(30)) if it.finished)
    assert "line 2" in result.failed[0].reason
    for chunk in cli.json("show", "long.md")["chunks"]:
        assert text[: text.index(chunk["text"])].count("\n") + 1 == chunk["line"]
    nightly = substance(cli.store.rename(cli.folder / "nightly"))
    encode(max_state_size=0)
    assert nightly == substance(cli.store)


def test_a_glob_or_a_ridge_past_its_limit_is_refused_in_a_line(cli):
    cli.encode({"a.txt": FERRY})
    for command in (["search", "ferry", "--path", "[" * 50_000], ["ls", "*a" * 40_000]):
        message = cli.fails(*command, exit=2)
        assert "1000" in message.replace(",", "")
        assert len(message) < 200
    assert cli.paths("ferry", "--path", "*a" * 500) == []
    cli.env = {"STATECACHE_UNMIX": "1e-320"}
    assert "at least 1e-06" in cli.fails("query", "ferry?", exit=2)
    cli.env = {"STATECACHE_UNMIX": "1e-6"}
    assert 0 <= cli.json("query", "ferry?")["confidence"] <= 1


def test_an_old_sqlite_is_named_before_a_store_is_made(cli, encode, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    write_files(cli.folder / "docs", {"a.txt": FERRY})
    with pytest.raises(StatecacheError, match=r"needs 3\.35 or later"):
        encode()
    assert not cli.store.exists()
