"""From format 1, beyond what test_frozen.py asks of every format."""

import shutil
import signal
import sqlite3
from contextlib import closing
from itertools import count

import pytest
from support import contents, substance

from statecache.retrieve.hybrid import best_chunks
from statecache.store import bm25
from statecache.store.store import Store


@pytest.fixture(autouse=True)
def _format_1(thaw):
    thaw(1, "llama")


def headings(cli):
    return {chunk["heading"] for chunk in cli.json("show", "long.md")["chunks"]}


def schema(store):
    with closing(sqlite3.connect(store / "catalog.sqlite")) as catalog:
        names = catalog.execute("SELECT name FROM sqlite_master").fetchall()
        [words] = catalog.execute("SELECT sql FROM sqlite_master WHERE name = 'words'").fetchone()
        columns = "SELECT * FROM pragma_table_info(?)"
        return words.split(), {name: catalog.execute(columns, name).fetchall() for name in names}


@pytest.mark.parametrize("step", [13, pytest.param(1, marks=pytest.mark.slow)])
def test_a_kill_at_any_point_loses_nothing(cli, with_fault, step):
    start = shutil.copytree(cli.store, cli.folder / "start")
    cli("encode")
    undisturbed = substance(cli.store)
    for nth in count(1, step):
        shutil.rmtree(cli.store)
        shutil.copytree(start, cli.store)
        if not (killed := with_fault(["encode"], "kill", nth, writes=step == 1)):
            break
        assert killed.returncode == -signal.SIGKILL
        cli("check", "--deep")
        assert cli.json("encode")["tokens"] == 0, nth
        assert substance(cli.store) == undisturbed, nth
    assert nth > 10


def test_the_owner_is_told_once_and_the_tables_are_those_of_a_new_store(cli):
    cli.store.chmod(0o755)
    first = cli("encode").stderr
    assert "now has format 2" in first
    assert "others may read" in first
    assert cli("encode", "-q").stderr == ""
    assert cli.paths("long", "--retriever", "bm25").count("long.md") > 1  # by its name
    cli.encode({}, "--store", "new")
    assert schema(cli.store) == schema(cli.folder / "new")


def test_unchanged_files_keep_their_chunks_until_a_rebuild(cli):
    cli("encode")
    assert headings(cli) == {None}
    chunks = cli.json("encode", "--rebuild")["chunks"]
    assert headings(cli) == {"\ufb01nal \uff21 caf\u00e9"}
    assert 0 < chunks["encoded"] <= len(cli.json("show", "long.md")["chunks"])
    assert cli.json("encode", "--rebuild")["documents"]["changed"] == 0
    cli("check", "--deep")


def test_a_dry_run_and_a_snapshot_leave_it_as_it_is(cli):
    before = contents(cli.store)
    assert cli.json("encode", "--dry-run")["chunks"]["pending"] == 0
    assert cli.json("encode", "--dry-run", "--rebuild")["chunks"]["pending"] > 0
    cli("snapshot", "copy")
    assert contents(cli.store) == before
    assert cli.json("status", "--store", "copy")["format"] == 1
    cli("encode")
    cli("snapshot", "copy")
    assert substance(cli.folder / "copy") == substance(cli.store)


def test_a_reader_goes_on_through_a_migration_and_a_rebuild(cli, monkeypatch):
    monkeypatch.setattr(bm25, "EXACT_TEXTS", 0)  # as in a large store

    def best():
        with store.transaction():
            return best_chunks(store, "café 1.2.10", None, 1)[0].chunk

    with Store.reading(cli.store, pytest.fail) as store:
        before = best()
        cli("encode")
        assert best()._replace(origin=before.origin) == before
        cli("encode", "--rebuild")
        assert best().heading


def test_repair_mends_a_damaged_text_of_format_1(cli):
    with closing(sqlite3.connect(cli.store / "catalog.sqlite")) as catalog, catalog:
        catalog.execute("UPDATE texts SET text = CAST(x'ff' AS TEXT) WHERE text LIKE '%at nine.'")
    cli("check", "--deep", exit=5)
    assert cli.json("repair")["mended"]
    assert cli.json("encode")["chunks"]["encoded"] == 1
    assert cli.paths("ferry at nine", "--retriever", "bm25")[0] == "ferry/times.md"
