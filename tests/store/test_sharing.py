"""The store under several processes, and in other people's folders."""

import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
from support import contents, json_lines, write_files

from statecache.errors import IncompatibleError
from statecache.maintain.repair import check
from statecache.progress import SILENT, Reporter
from statecache.query.query import Answerer
from statecache.session import Session
from statecache.settings.overrides import Overrides
from statecache.store.store import Store

FILES = {"a.txt": "The ferry leaves at dawn.", "b.txt": "The puffins eat sand eels."}
QUICK = Overrides({"device": "cpu", "max_tokens": 1, "threads": 1})


class Strict(Reporter):
    def warn(self, message):
        assert "damaged" not in message


def rows(version):
    """The first third changes with the version."""
    texts = (f"Ferry {n} v{version}." if n < 12 else f"Eel {n}." for n in range(40))
    return {"r.jsonl": json_lines(*({"id": n, "text": text} for n, text in enumerate(texts)))}


def test_a_reader_that_holds_a_shard_keeps_its_state_and_then_sees_the_new_store(cli):
    cli.encode({"a.txt": FILES["a.txt"]})
    with Store.reading(cli.store, SILENT.warn) as store:
        answerer = Answerer(Session(store, QUICK), SILENT)
        [old] = answerer.answer("ferry?").sources
        with store.transaction():
            [held] = store.shards.map([store.chunks.by_id(old.id).state_key])
        cli.encode({"a.txt": "The ferry is cancelled."})
        assert not held.path.exists()
        assert held.is_intact()
        [new] = answerer.answer("ferry?").sources
    assert (new.text, new.cached) == ("The ferry is cancelled.", True)


@pytest.mark.parametrize("nights", [3, pytest.param(60, marks=pytest.mark.slow)])
def test_readers_in_a_loop_never_fail_during_encode_and_gc(full, nights):
    full.encode(rows(0))

    def write():
        for night in range(1, nights + 1):
            full.encode(rows(night))
            full("gc")

    answers = []
    with Store.reading(full.store, Strict().warn) as store, ThreadPoolExecutor() as pool:
        answerer = Answerer(Session(store, QUICK.with_flags(retriever="bm25")), Strict())
        writer = pool.submit(write)
        while not writer.done():
            answers.append(answerer.answer("ferry?"))
            assert check(full.store, SILENT, deep=True).ok
        writer.result()
        answers.append(answerer.answer("ferry?"))
    assert {len(answer.sources) for answer in answers} == {5}
    versions = [{source.text.split()[-1] for source in answer.sources} for answer in answers]
    assert all(len(seen) == 1 for seen in versions)
    assert (versions[0], versions[-1]) == ({"v0."}, {f"v{nights}."})


def test_encode_and_gc_go_on_in_the_middle_of_a_check(full):
    class Slow(Reporter):
        @contextmanager
        def task(self, title, total, unit):
            full.encode(rows(1))
            full("gc")
            yield lambda amount: None

    full.encode(rows(0))
    shards = set((full.store / "shards").iterdir())
    assert check(full.store, Slow(), deep=True).ok
    assert shards - set((full.store / "shards").iterdir())


def test_a_second_writer_is_turned_away_or_waits_but_a_reader_does_neither(cli):
    cli.encode(FILES)
    with ThreadPoolExecutor() as pool:
        with Store.writing(cli.store, SILENT.warn):
            for command in (["encode"], ["gc"], ["repair"], ["rm", "docs"], ["gc", "--wait=0.2s"]):
                assert "another run" in cli.fails(*command, exit=11)
            assert cli.paths("ferry") == ["a.txt"]
            cli("check")
            cli("encode", "--dry-run")
            waiting = pool.submit(cli.encode, {"c.txt": "New."}, "--wait", "1m")
            time.sleep(0.7)
            assert not waiting.done()
        assert waiting.result()["documents"]["added"] == 1


def test_a_reader_never_takes_the_states_of_a_rebuilt_store(cli):
    cli.encode(FILES)
    with Store.reading(cli.store, SILENT.warn) as store:
        answerer = Answerer(Session(store, QUICK), SILENT)
        cli("encode", "--rebuild", "--codec", "fp16")
        with pytest.raises(IncompatibleError, match="rebuilt"):
            answerer.answer("ferry?")


def test_a_newer_format_is_refused_untouched(cli):
    cli.encode(FILES)
    with closing(sqlite3.connect(cli.store / "catalog.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    before = contents(cli.store)
    for arguments in (["status"], ["encode"], ["gc"], ["repair"], ["check"]):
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


def test_a_store_can_be_moved_under_any_name_and_read_without_a_cache(cli):
    write_files(cli.folder / "docs", FILES)
    cli("encode", "docs", "--model", "builtin", "--embedder", "none")
    expected = cli.json("query", "ferry?", "--trace")["trace"]
    moved = shutil.move(cli.store, cli.folder / "索引 é?#%20")
    cli = replace(cli, env={"XDG_CACHE_HOME": str(cli.folder / "docs/a.txt")})  # not a folder
    assert cli.json("query", "ferry?", "--trace", "--store", moved)["trace"] == expected
