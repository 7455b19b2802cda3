"""Each writer, failed at each of its changes to the disk: by a kill, SIGTERM or a full disk."""

import shutil
import signal
from itertools import count

import pytest
from support import flip_a_bit, json_lines, substance, write_files

from statecache.maintain.repair import check
from statecache.progress import SILENT
from statecache.store.location import has_store

EXITS = {"kill": {-signal.SIGKILL}, "term": {130}, "full": {0, 1}}  # SQLite survives some failures


def rows(numbers):
    return json_lines(*({"text": f"The ferry number {number} leaves."} for number in numbers))


def first_encode(cli):
    write_files(cli.folder / "docs", {"a.jsonl": rows(range(3)), "b/c.txt": "The eels."})
    return "encode", "docs", "--model", cli.model, "--embedder", cli.embedder


def nightly_encode(cli):
    """It adds, edits, renames and removes, and enough dies for it to compact."""
    cli.encode({"a.jsonl": rows(range(9)), "b/c.txt": "The eels.", "d.txt": "The rats."})
    (cli.folder / "docs/b").rename(cli.folder / "docs/e")
    (cli.folder / "docs/d.txt").unlink()
    write_files(cli.folder / "docs", {"a.jsonl": rows(range(7, 11))})
    return ("encode",)


def rebuild(cli):
    cli.encode({"a.jsonl": rows(range(3))})
    return "encode", "--rebuild", "--codec", "fp16", "--chunk-tokens", "12"


def gc(cli):
    cli.encode({"a.jsonl": rows(range(9))})
    cli.encode({"a.jsonl": rows(range(1, 10))})
    assert cli.json("status")["bytes"]["dead"]
    return ("gc",)


def repair(cli):
    cli.encode({"a.jsonl": rows(range(5))})
    flip_a_bit(max((cli.store / "shards").iterdir(), key=lambda path: path.stat().st_size))
    flip_a_bit(*cli.store.glob("*.faiss"))
    return ("repair",)


def damage_in(cli):
    """What `check --deep` finds. A first run may end before there is a store."""
    found = check(cli.store, SILENT, deep=True).damage if has_store(cli.store) else ()
    return {damage.path for damage in found}


def survive_faults(cli, with_fault, prepare, kind, numbers, writes):
    command, start = prepare(cli), cli.folder / "start"
    if is_old := cli.store.exists():
        shutil.copytree(cli.store, start)
    damage_before = damage_in(cli)
    most_work = states_made(cli.json(*command))
    undisturbed = substance(cli.store)

    for nth in numbers:
        shutil.rmtree(cli.store)
        if is_old:
            shutil.copytree(start, cli.store)
        if not (failed := with_fault(command, kind, nth, writes=writes)):
            return nth
        assert failed.returncode in EXITS[kind], (nth, failed.stderr)
        assert "unexpected" not in failed.stderr, nth
        assert "Traceback" not in failed.stderr, nth
        assert damage_in(cli) <= damage_before, nth

        # No commit is lost: the later the fault, the less is left to do.
        work = states_made(cli.json(*command))
        assert work <= most_work, nth
        most_work = work if kind == "kill" else most_work
        assert substance(cli.store) == undisturbed, nth
        assert not damage_in(cli), nth
    raise AssertionError("the command never ended")


def states_made(result):
    return result.get("chunks", result).get("encoded", 0)


@pytest.mark.parametrize("kind", EXITS)
@pytest.mark.parametrize("prepare", [first_encode, nightly_encode, gc, repair])
def test_a_sample_of_faults_is_survived(full, with_fault, prepare, kind):
    first = 1 + 3 * list(EXITS).index(kind)
    step = 7 if prepare is gc else 17
    assert survive_faults(full, with_fault, prepare, kind, count(first, step), False) > first


@pytest.mark.slow
@pytest.mark.parametrize("kind", EXITS)
@pytest.mark.parametrize("prepare", [first_encode, nightly_encode, rebuild, gc, repair])
def test_every_fault_is_survived(full, with_fault, prepare, kind):
    assert survive_faults(full, with_fault, prepare, kind, count(1), kind != "term") > 10


@pytest.mark.parametrize("step", [9, pytest.param(1, marks=pytest.mark.slow)])
def test_a_snapshot_that_is_killed_leaves_the_last_one_whole(full, with_fault, step):
    full.encode({"a.jsonl": rows(range(3))})
    full("snapshot", "old")
    old, target = substance(full.folder / "old")["chunks"], full.folder / "snapshot"
    full.encode({"a.jsonl": rows(range(2, 6))})
    new = substance(full.store)
    for nth in count(1, step):
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(full.folder / "old", target)
        if not with_fault(("snapshot", target), "kill", nth, writes=True, folder=target):
            break
        full("check", "--deep", "--store", target)
        assert substance(target)["chunks"] in (old, new["chunks"])
        full("snapshot", target)
        assert substance(target) == new
    assert nth > 10
