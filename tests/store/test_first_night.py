"""The first `encode` of a store that the release made with the builtin model."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support import contents

from statecache.model.folder import ASSETS

GONE = {"secrets.yaml": "key", "backup.txt": "key", "diary.txt": "link", "drafts": "git"}
KEPT = ("ferry.md", "fares.csv", "setup.html")


@pytest.fixture
def asked(cli, thaw):
    [(arguments, answer)] = thaw("1-builtin", "builtin")
    with closing(sqlite3.connect(cli.store / "catalog.sqlite")) as catalog, catalog:
        # The package no longer has the release's weigher, which shapes no state.
        catalog.execute("DELETE FROM copies WHERE path LIKE '%/weigher.safetensors'")
        for (path,) in catalog.execute("SELECT path FROM copies"):
            (cli.store / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ASSETS / "builtin" / Path(path).name, cli.store / path)
    [settings] = (cli.store / "models").glob("*/statecache.toml")
    shutil.copy(Path(__file__).parent / "frozen" / "builtin-settings-1.toml", settings)
    return arguments, answer


def test_only_what_was_misread_is_encoded_and_what_was_private_leaves(cli, asked):
    def chunks():
        return [(c["id"], c["cached"]) for name in KEPT for c in cli.json("show", name)["chunks"]]

    (arguments, then), before = asked, chunks()
    assert cli("encode", "--dry-run").stderr.count("would leave the store") == len(GONE)
    warnings = cli("encode", "-q").stderr.splitlines()
    for name, why in GONE.items():
        [warning] = (line for line in warnings if f"docs/{name} has left" in line)
        assert why in warning
    assert cli("encode", "-q").stderr == ""

    assert chunks() == before
    assert "10^6" in cli.json("show", "power.html")["chunks"][0]["text"]
    assert cli.json("status")["states"] == len(before) + 1
    now = cli.json(*arguments, "--on-miss", "fail")
    assert now["sources"][0]["id"] == then["sources"][0]["id"]
    held = b"".join(it for path, it in contents(cli.store).items() if "models" not in path.parts)
    for word in (b"quillwort", b"sundew", b"bogbean", b"marram"):
        assert word not in held.lower()
