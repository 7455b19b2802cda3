"""The examples in scripts/, run as cron, systemd and Make would run them; and the benchmarks."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from support import REPOSITORY, json_lines, write_files

SCRIPTS = REPOSITORY / "scripts"
STATECACHE = Path(sys.executable).with_name("statecache")
BOILER = "The boiler is serviced every October."


def cron_command():
    return (SCRIPTS / "crontab").read_text().splitlines()[-1].split(maxsplit=5)[5]


def systemd_command():
    unit = (SCRIPTS / "statecache-encode.service").read_text()
    return re.search(r"^ExecStart=(.*)", unit, re.M)[1].replace("%h", "$HOME")


@pytest.mark.parametrize("command", [cron_command, systemd_command])
def test_the_nightly_command_runs_in_a_bare_environment(cli, command):
    (cli.folder / ".local/bin").mkdir(parents=True)
    (cli.folder / ".local/bin/statecache").symlink_to(STATECACHE)
    cli.encode({"a.md": "Nothing yet."}, "--store", "notes.statecache")
    write_files(cli.folder, {"docs/café.md": BOILER})
    bare = {"HOME": str(cli.folder), "LOGNAME": "user", "PATH": "/usr/bin:/bin", "SHELL": "/bin/sh"}
    night = subprocess.run(
        ["/bin/sh", "-c", command()],
        cwd="/",
        env=bare,
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    assert night.returncode == 0, night.stderr
    assert bool(night.stdout + night.stderr) == (command is systemd_command)
    [source] = cli.json("search", "boiler", "--store", "notes.statecache")["sources"]
    assert (source["path"], source["cached"]) == ("café.md", True)


def test_the_pipeline_goes_on_after_exits_3_and_4_and_does_nothing_twice(cli):
    rows = json_lines({"id": 1, "question": "boiler?"}, {})
    files = {"notes/a.md": BOILER, "notes/b.jsonl": "oops"}
    write_files(cli.folder, files | {"questions/x.jsonl": rows, "questions/y.jsonl": rows})
    settings = {"STATECACHE_EMBEDDER": "none", "STATECACHE_MODEL": str(cli.model)}

    def make(*variables):
        command = ["make", "-j", "-f", SCRIPTS / "pipeline.mk", "DOCS=notes", *variables]
        env = os.environ | settings | {"STATECACHE": str(STATECACHE)}
        subprocess.run(command, cwd=cli.folder, env=env, check=True)
        answers = sorted((cli.folder / "answers").iterdir())
        assert [path.name for path in answers] == ["x.jsonl", "y.jsonl"]
        good, bad = map(json.loads, answers[1].read_text().splitlines())
        assert "error" in bad
        return good["sources"][0]["cached"], [path.stat().st_mtime_ns for path in answers]

    assert not make("MAX_TIME=0")[0]
    finished = make()
    assert finished[0]
    assert make() == finished


@pytest.mark.skipif(not shutil.which("rsync"), reason="rsync is not installed")
def test_a_reader_with_no_sources_models_network_or_cache_never_notices_the_switch(
    cli, tiny_embedder
):
    maker = replace(cli, folder=cli.folder / "maker")
    maker.model = shutil.copytree(cli.model, maker.folder / "model")
    maker.embedder = shutil.copytree(tiny_embedder, maker.folder / "embedder")
    for night in (1, 2, 3):
        maker.encode({"a.txt": f"The ferry, night {night}.", f"{night}.txt": f"Eels {night}."})
        maker("snapshot", cli.folder / f"outgoing-{night}", "--with-models")
    shutil.rmtree(maker.folder)

    def publish(night):
        command = [SCRIPTS / "publish.sh", f"outgoing-{night}", "served"]
        env = os.environ | {"STATECACHE": str(STATECACHE)}
        subprocess.run(command, cwd=cli.folder, env=env, check=True)

    def ask():
        result = reader("query", "ferry night?", "--store", "served/current", "--json")
        best = next(s for s in json.loads(result.stdout)["sources"] if s["path"] == "a.txt")
        assert (result.stderr, best["cached"], best["stale"]) == ("", True, False)
        return best["text"]

    nowhere = str(SCRIPTS / "crontab" / "nowhere")
    reader = replace(
        cli, env={"XDG_CACHE_HOME": nowhere, "HF_HOME": nowhere, "HF_HUB_OFFLINE": "1"}
    )
    publish(1)
    seen = [ask()]
    with ThreadPoolExecutor() as pool:
        for night in (2, 3):
            publishing = pool.submit(publish, night)
            while not publishing.done():
                seen.append(ask())
            publishing.result()
    seen.append(ask())
    assert seen == sorted(seen)
    assert (seen[0], seen[-1]) == ("The ferry, night 1.", "The ferry, night 3.")
    assert len(list((cli.folder / "served").glob(".published.*"))) == 2


def test_every_python_script_still_finds_what_it_imports():
    """Nothing else would notice a renamed module, as most take too long to run."""
    pytest.importorskip("gguf")
    load = "import runpy, sys; [runpy.run_path(path) for path in sys.argv[1:]]"
    scripts = [*SCRIPTS.glob("*.py"), SCRIPTS / "bench/__main__.py"]
    subprocess.run([sys.executable, "-c", load, *scripts], cwd=SCRIPTS / "bench", check=True)
