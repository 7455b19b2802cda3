"""`encode --ray`, on a real cluster that is bound to loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from random import Random

import pytest
from support import json_lines, sentences, substance, write_files, write_model, write_tiny_reader

pytest.importorskip("ray")

HEAD = """
import sys
from statecache.ingest.cluster import connected
with connected("local", 2):
    import ray
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""
ROWS = {"rows.jsonl": json_lines(*({"text": text} for text in sentences(600, Random(0))))}


@pytest.fixture(scope="module")
def head():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HEAD], text=True, **pipes) as process:
        process.address = process.stdout.readline().strip()
        yield process


@pytest.fixture
def cli(cli, tiny_embedder):
    cli.embedder, cli.forker = tiny_embedder, None
    return cli


def descendants(pid):
    found = {}
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):  # it has just ended
            for child in listing.read_text().split():
                found |= {int(child): Path(f"/proc/{child}/cmdline").read_text()}
                found |= descendants(child)
    return found


def start(cli, head, *options):
    write_files(cli.folder / "docs", ROWS)
    tiny = ("--model", cli.model, "--embedder", cli.embedder)
    return cli.start("encode", "docs", *tiny, "--ray", head.address, *options)


def stop_a_reading_worker(driver, head):
    """Stopped, it holds its jobs and so keeps the run from ending."""
    next(line for line in driver.stderr if "will take" in line)
    while driver.poll() is None:
        for pid, title in descendants(head.pid).items():
            if title.startswith("ray::Actor.work"):
                os.kill(pid, signal.SIGSTOP)
                return pid
    pytest.fail("no worker was seen at work")


def assert_equals_a_local_run(cli, *options):
    cli.encode(ROWS, "--store", "alone", *options)
    assert substance(cli.store) == substance(cli.folder / "alone")
    cli("check", "--deep")


def test_a_local_cluster_gives_the_store_of_a_local_run(cli, tmp_path):
    cli.model = write_model(tmp_path / "prefixed", bos=True)
    assert cli.encode(ROWS, "--ray", "local", "--workers", "2")["chunks"]["encoded"] == 600
    assert cli.json("status")["calibration"] == "corpus"
    assert_equals_a_local_run(cli)


def test_workers_encode_for_a_reader(cli, head, tmp_path, tiny_llama):
    cli.model, cli.embedder = write_tiny_reader(tmp_path / "reader", tiny_llama), "none"
    notes = {"notes.txt": "\n\n".join(sentences(30, Random(0)))}
    cli.encode(notes, "--ray", head.address, "--workers", "1")
    cli.encode(notes, "--store", "alone")
    assert substance(cli.store) == substance(tmp_path / "alone")


def test_a_local_cluster_listens_on_loopback_alone(head):
    processes = descendants(head.pid)
    sockets = set()
    for link in (link for pid in processes for link in Path(f"/proc/{pid}/fd").glob("*")):
        with suppress(OSError):
            sockets.add(link.readlink().name)
    tables = (path.read_text() for path in Path("/proc/net").glob("tcp*"))
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    listening = [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    assert listening
    assert all("0100007F:" in address for address in listening)
    assert not [title for title in processes.values() if "dashboard.py" in title]


def test_a_killed_worker_loses_nothing(cli, head):
    cli.embedder = "none"
    with start(cli, head, "--codec", "int8", "--workers", "1") as driver:
        os.kill(stop_a_reading_worker(driver, head), signal.SIGKILL)
        assert "a worker was lost" in driver.stderr.read()
    assert driver.returncode == 0
    assert_equals_a_local_run(cli, "--codec", "int8")


@pytest.mark.parametrize(("ending", "exit"), [(signal.SIGKILL, -9), (signal.SIGTERM, 130)])
def test_a_killed_driver_resumes(cli, head, ending, exit):
    cli.embedder, on_ray = "none", ("--ray", head.address, "--workers", "1")
    cli.encode(ROWS, "--codec", "int8", "--max-state-size", "0")
    briefly = cli.json("encode", *on_ray, "--max-state-size", "1G", "--max-time", "0", exit=4)
    assert briefly["chunks"]["encoded"] == 1

    with start(cli, head, "--workers", "1") as driver:
        worker = stop_a_reading_worker(driver, head)
        driver.send_signal(ending)
        assert driver.wait() == exit
        with suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL)
    cli("check", "--deep")
    kept = cli.json("status")["states"]
    assert 0 < kept < 600
    assert cli.json("encode", *on_ray)["chunks"]["encoded"] == 600 - kept
    assert_equals_a_local_run(cli, "--codec", "int8")


def test_a_worker_with_another_model_is_refused(cli, head):
    cli.embedder, cli.model = "none", shutil.copytree(cli.model, cli.folder / "model")
    other = write_model(cli.folder / "other", seed=1)
    with start(cli, head, "--codec", "int8") as driver:
        next(line for line in driver.stderr if "will take" in line)  # the driver has its model
        (other / "model.safetensors").replace(cli.model / "model.safetensors")
        assert "has another model" in driver.stderr.read()
    assert driver.returncode == 6
    assert cli.json("status")["states"] == 0


def test_an_address_that_does_not_answer_is_a_clear_error(cli):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert "no Ray cluster" in cli.encode(ROWS, "--ray", address, exit=1)["error"]["message"]
        assert not cli.store.exists()
        silent.listen()
        assert "no Ray cluster" in cli.encode(ROWS, "--ray", address, exit=1)["error"]["message"]
    for wrong in ("head", "127.0.0.1:x", "ray://127.0.0.1:1"):
        assert "HOST:PORT" in cli.fails("encode", "--ray", wrong, exit=2)
    assert "without --ray" in cli.fails("encode", "--workers", "2", exit=2)
