import shutil
import tempfile
from pathlib import Path

import pytest
from support import contents, substance

FILES = {"a.txt": "The ferry leaves at dawn.", "b.txt": "The puffins eat sand eels."}


def inodes(store):
    return {path.name: path.stat().st_ino for path in (store / "shards").iterdir()}


def test_a_snapshot_shares_shards_keeps_its_commit_and_can_be_brought_up_to_date(full):
    full.encode(FILES)
    first, copy = substance(full.store), full.folder / "copy"
    assert full.json("snapshot", copy)["chunks"] == 2
    assert inodes(copy) == inodes(full.store)

    full.encode({"a.txt": "The ferry is cancelled."})
    full("encode", "-", stdin="The piped rats.")
    full("gc")
    assert substance(copy) == first
    full("check", "--deep", "--store", copy)
    full("snapshot", copy)
    assert substance(copy) == substance(full.store)
    assert inodes(copy) == inodes(full.store)


def test_a_snapshot_on_another_disk_is_a_copy(full):
    if not Path("/dev/shm").is_dir():
        pytest.skip("no second file system")
    full.encode(FILES)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        full("snapshot", other)
        assert substance(Path(other)) == substance(full.store)
        full("check", "--deep", "--store", other)


def test_a_snapshot_never_replaces_other_work_nor_spreads_damage(cli):
    cli.encode(FILES)
    cli.encode({}, "--store", "other")
    cli("snapshot", "grown")
    cli.encode({"c.txt": "Only here."}, "--store", "grown")
    for folder in ("docs", "other", "grown"):
        before = contents(cli.folder / folder)
        assert "a new folder" in cli.fails("snapshot", folder, exit=1)
        assert contents(cli.folder / folder) == before
    assert "outside" in cli.fails("snapshot", cli.store / "inner", exit=2)
    shutil.rmtree(cli.store / "shards")
    assert "repair" in cli.fails("snapshot", "new", exit=5)
