import os
import shutil

import pytest
from support import write_files

FILES = {"a.txt": "The ferry leaves.", "sub/b.txt": "The puffins eat.", "c.txt": "The rats left."}


@pytest.fixture
def cli(cli):
    """Permissions bind root too, once it has given up the right to override them."""
    if os.geteuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("running as root, and setpriv is missing")
        cli.wrapper = ("setpriv", "--bounding-set", "-dac_override,-dac_read_search")
    yield cli
    for folder, subfolders, _ in os.walk(cli.folder):  # so that pytest can delete them
        for name in subfolders:
            os.chmod(f"{folder}/{name}", 0o755)  # noqa: PTH101


def test_a_folder_that_cannot_be_listed_keeps_its_documents_and_fails_every_run(cli):
    cli.encode(FILES)
    (cli.folder / "docs/sub").chmod(0)
    assert cli.encode({"z.txt": "The end."}, exit=1)["documents"]["added"] == 1
    assert f"statecache rm {cli.folder / 'docs/sub'} --store" in cli.fails("encode", exit=1)
    assert cli.paths("puffins") == ["sub/b.txt"]
    cli("rm", "docs/sub")
    cli("encode")


@pytest.mark.parametrize(("name", "mode"), [("c.txt", 0), ("sub", 0o644)])
def test_what_cannot_be_opened_is_named_once_and_keeps_its_documents(cli, name, mode):
    cli.encode(FILES)
    (cli.folder / "docs" / name).chmod(mode)
    result = cli.encode({"z.txt": "The end."}, exit=3)
    assert result["failed"][0]["path"].startswith(name)
    assert (result["documents"]["added"], result["chunks"]["total"]) == (1, 4)
    assert cli.json("encode")["documents"]["failed"] == 1

    (cli.folder / "docs" / name).chmod(0o755)
    result = cli.json("encode")
    assert (result["failed"], result["documents"]["unchanged"], result["tokens"]) == ([], 4, 0)


def test_states_that_are_out_of_reach_for_a_while_are_not_lost(cli):
    cli.encode(FILES)
    (cli.store / "shards").chmod(0)
    assert "shards" in cli.fails("encode", exit=1)
    assert not cli.json("query", "ferry?")["sources"][0]["cached"]
    (cli.store / "shards").chmod(0o755)
    assert cli.json("encode")["tokens"] == 0


def test_a_read_only_store_serves_a_reader_who_cannot_see_its_makers_files(cli, minilm):
    embedder = shutil.copytree(minilm, cli.folder / "home/embedder")
    write_files(cli.folder / "home/docs", FILES)
    cli("encode", "home/docs", "--model", "builtin", "--embedder", embedder)
    (cli.folder / "home").chmod(0)
    for path in (*cli.store.rglob("*"), cli.store):
        path.chmod(0o555)
    [best, *_] = cli.json("query", "What sails?", "--embedder", minilm)["sources"]
    assert (best["path"], best["cached"]) == ("a.txt", True)
    assert "permission" in cli.fails("encode", exit=1)


def test_a_read_only_store_of_format_1_is_queried_as_it_is(cli, thaw):
    _, _, (arguments, then) = thaw(1, "llama")
    for path in (*cli.store.rglob("*"), cli.store):
        path.chmod(0o555)
    now = cli.json(*arguments)
    assert [source["id"] for source in now["sources"]] == [it["id"] for it in then["sources"]]
    assert "permission" in cli.fails("encode", exit=1)
    assert cli.json("status")["format"] == 1
