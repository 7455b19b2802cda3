import json
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from forking import Forker
from support import write_model


@pytest.fixture(scope="session")
def prefixed_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("prefixed"), bos=True)


@pytest.fixture
def full(cli, prefixed_model, tiny_embedder):
    """Its stores have every part: a prefix state, vectors and FAISS files."""
    cli.model, cli.embedder = prefixed_model, tiny_embedder
    return cli


@pytest.fixture
def thaw(cli):
    def unpack(version, name):
        """As the command's store. Returns each command that was run on it, with its JSON."""
        frozen = Path(__file__).with_name("frozen") / f"format-{version}.tar.xz"
        with tarfile.open(frozen) as archive:
            members = [it for it in archive if it.name.startswith(f"{name}/")]
            archive.extractall(cli.folder, members, filter="data")
        for path in [*(cli.folder / name).rename(cli.folder / "thawed").iterdir()]:
            path.rename(cli.store if path.name == "store" else cli.folder / path.name)
        places = [("sources", "path"), ("sources", "root")]
        places += [] if str(version).startswith("1") else [("named", "path")]
        with closing(sqlite3.connect(cli.store / "catalog.sqlite")) as catalog, catalog:
            for table, column in places:
                sql = f"UPDATE {table} SET {column} = CAST(replace({column}, ?, ?) AS BLOB)"
                # As if the sources had always lain here.
                catalog.execute(sql, [f"/tmp/statecache-frozen/{name}", str(cli.folder)])
        return json.loads((cli.folder / "recorded.json").read_text())

    return unpack


@pytest.fixture(scope="session")
def faulty_forker(tmp_path_factory):
    """Runs commands that fail as faults.c describes."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("injecting faults needs Linux and a C compiler")
    library = tmp_path_factory.mktemp("faults") / "faults.so"
    source = Path(__file__).with_name("faults.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    with closing(Forker(LD_PRELOAD=str(library))) as forker:
        yield forker


@pytest.fixture
def with_fault(full, faulty_forker):
    def run(arguments, kind, nth, *, writes=False, folder=None):
        """The result, or None if the command made fewer changes than `nth`."""
        mark = full.folder / "struck"
        fault = {"FOLDER": folder or full.store, "AT": nth, "KIND": kind, "MARK": mark}
        env = {f"FAULT_{name}": str(value) for name, value in fault.items()}
        env |= {"FAULT_WRITES": "1"} if writes else {}
        result = replace(full, env=env, forker=faulty_forker)(*arguments, exit=None)
        if not mark.exists():
            assert result.returncode == 0, result.stderr
            return None
        mark.rmdir()
        return result

    return run
