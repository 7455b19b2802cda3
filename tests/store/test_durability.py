"""The store under other processes, interruptions and damage."""

import json
import shutil
import signal
import sqlite3
from contextlib import closing

import pytest
from support import contents, json_lines, write_files

from statecache.config import Choices
from statecache.pipeline.query import Answerer
from statecache.pipeline.setup import Setup
from statecache.progress import SILENT
from statecache.store.store import Store

FILES = {"a.txt": "The ferry leaves at dawn.", "b.txt": "The puffins eat sand eels."}

# Runs the command line, and sends it a signal just before its nth fsync.
SIGNAL_AT_FSYNC = """
import itertools, os, signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs inherit SIG_IGN
calls, fsync = itertools.count(1), os.fsync
def interfering(descriptor):
    if next(calls) == int(os.environ["NTH"]):
        signal.raise_signal(int(os.environ["SIGNAL"]))
    fsync(descriptor)
os.fsync = interfering
import statecache.__main__
"""


def outcome(cli, *options):
    answer = cli.json("query", "the ferry?", "--trace", *options)
    return answer["answer"], answer["trace"], [source["cached"] for source in answer["sources"]]


def test_a_reader_that_holds_a_shard_keeps_its_state_and_then_sees_the_new_store(cli):
    cli.encode({"a.txt": FILES["a.txt"]})
    with Store.reading(cli.store, SILENT.warn) as store:
        answerer = Answerer(Setup(store, Choices({"device": "cpu"})), SILENT)
        [old] = answerer.answer("ferry?").sources
        with store.transaction():
            [held] = store.shards.map([store.chunks.by_id(old.id).state_key])
        cli.encode({"a.txt": "The ferry is cancelled."})
        assert not held.path.exists()
        assert held.is_sound()
        [new] = answerer.answer("ferry?").sources
    assert (new.text, new.cached) == ("The ferry is cancelled.", True)


def test_readers_never_fail_while_encode_runs(cli):
    def version(number):
        return {
            "r.jsonl": json_lines(*({"id": n, "text": f"Ferry {n} v{number}."} for n in range(40)))
        }

    cli.encode(version(0))
    answers = []
    with Store.reading(cli.store, SILENT.warn) as store:
        answerer = Answerer(
            Setup(store, Choices({"device": "cpu", "max_tokens": 1, "threads": 1})), SILENT
        )
        for number in (1, 2, 3):
            write_files(cli.folder / "docs", version(number))
            writer = cli.start("encode")
            while writer.poll() is None:
                answers.append(answerer.answer("ferry?"))
            assert writer.returncode == 0
    assert {len(answer.sources) for answer in answers} == {5}
    versions = [{source.text.split()[-1] for source in answer.sources} for answer in answers]
    assert all(len(seen) == 1 for seen in versions)
    assert versions[-1] == {"v3."}


def test_a_second_writer_is_turned_away_but_a_reader_is_not(cli):
    cli.encode(FILES)
    with Store.writing(cli.store, SILENT.warn):
        assert "another run" in cli.fails("encode", exit=11)
        assert cli.paths("ferry") == ["a.txt"]


@pytest.mark.parametrize(("number", "exit"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_after_a_signal_at_any_fsync_a_rerun_equals_an_undisturbed_run(cli, number, exit):
    cli.encode(FILES, "--store", "undisturbed")
    expected = outcome(cli, "--store", "undisturbed")
    encode = ("encode", "docs", "--model", cli.model, "--embedder", "none")
    for nth in range(1, 100):
        shutil.rmtree(cli.store, ignore_errors=True)
        cli.env = {"NTH": str(nth), "SIGNAL": str(int(number))}
        if (code := cli.start(*encode, python=("-c", SIGNAL_AT_FSYNC)).wait()) == 0:
            break
        assert code == exit
        cli(*encode)
        assert outcome(cli) == expected
        assert len(list((cli.store / "shards").iterdir())) == 1
    assert nth > 5


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda path: path.write_bytes(path.read_bytes()[:500]),
        lambda path: path.unlink(),
    ],
    ids=["flipped", "truncated", "deleted"],
)
def test_a_damaged_state_is_a_miss_with_the_same_answer(cli, damage):
    cli.encode({"a.txt": FILES["a.txt"]})
    answer, trace, _ = outcome(cli)
    [shard] = (cli.store / "shards").iterdir()
    damage(shard)
    before = contents(cli.store)
    assert outcome(cli) == (answer, trace, [False])
    result = cli("query", "ferry?", "--json")
    assert str(shard) in result.stderr
    assert json.loads(result.stdout)["tokens"]["reused"] == 0
    assert contents(cli.store) == before

    shard.unlink(missing_ok=True)  # as the warning says
    assert cli.json("encode")["chunks"]["encoded"] == 1
    assert outcome(cli) == (answer, trace, [True])


@pytest.mark.parametrize("damage", [lambda p: p.write_bytes(b"junk" * 999), lambda p: p.unlink()])
def test_a_damaged_catalog_is_reported_and_the_shards_are_left_alone(cli, damage):
    cli.encode(FILES)
    damage(cli.store / "catalog.sqlite")
    before = contents(cli.store)
    for arguments in (["status"], ["query", "ferry?"], ["encode", "docs"]):
        assert "encode again" in cli.fails(*arguments, exit=5)
    assert contents(cli.store) == before


def test_a_newer_format_is_refused_untouched(cli):
    cli.encode(FILES)
    with closing(sqlite3.connect(cli.store / "catalog.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    before = contents(cli.store)
    for arguments in (["status"], ["encode"]):
        assert "upgrade statecache" in cli.fails(*arguments, exit=6)
    assert contents(cli.store) == before


@pytest.mark.parametrize("names", [["a.txt"], ["lock", ".gitignore"], ["catalog.sqlite"]])
def test_a_folder_in_use_is_not_made_a_store(cli, names):
    (folder := cli.folder / "project").mkdir()
    for name in names:
        with closing(sqlite3.connect(folder / name)) as connection:
            connection.execute("CREATE TABLE theirs (x)")
    before = contents(folder)
    assert "a new folder" in cli.encode(FILES, "--store", folder, exit=1)["error"]["message"]
    assert contents(folder) == before


def test_a_store_can_be_copied_under_any_name_and_read_without_a_cache(cli):
    write_files(cli.folder / "docs", FILES)
    cli("encode", "docs", "--embedder", "none")
    expected = outcome(cli)
    copy = cli.store.rename(cli.folder / "索引 é?#%20")
    cli.env = {"XDG_CACHE_HOME": str(cli.folder / "docs/a.txt")}  # no folder can be made there
    assert outcome(cli, "--store", copy) == expected
    flip_a_bit(copy / "builtin-model/model.safetensors")
    assert "builtin-model is damaged" in cli.fails("query", "ferry?", "--store", copy, exit=5)
