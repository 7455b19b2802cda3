"""Downloads, from a server that is like a mirror of the Hub: it has files, and no listing."""

import hashlib
import json
import shutil
import threading
import time
from contextlib import contextmanager, suppress
from contextvars import copy_context
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnx
import pytest
from huggingface_hub import constants
from safetensors.numpy import save
from support import tiny, write_embedder, write_files, write_model

from statecache import hub
from statecache.errors import DownloadError, ModelError
from statecache.progress import Reporter
from statecache.retrieve.embedder import Embedder, find_embedder

FIRST, SECOND = "a" * 40, "b" * 40
DOCS = {"a.txt": "The ferry leaves at dawn."}


class Mirror(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.main, self.requests = {}, {}, []
        self.corrupt, self.stall_at, self.takes_ranges = None, None, True
        self.is_down, self.released = False, threading.Event()

    def publish(self, repository, files, commit=FIRST):
        if not isinstance(files, dict):
            files = {path.name: path.read_bytes() for path in files.iterdir()}
        self.files |= {(repository, commit, name): data for name, data in files.items()}
        self.main[repository] = commit

    def fetched(self):
        return [(name, start) for method, _, name, start in self.requests if method == "GET"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mirror = self.server
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) * mirror.takes_ranges
        mirror.requests.append((self.command, revision, name, start))
        if mirror.is_down:
            return
        commit = mirror.main.get(repository) if revision == "main" else revision
        if (data := mirror.files.get((repository, commit, name))) is None:
            self.send_error(404)
            return
        is_large = name.endswith((".safetensors", ".onnx"))
        etag = hashlib.sha256(data) if is_large else hashlib.sha1(b"blob %d\0" % len(data) + data)
        self.send_response(206 if start else 200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{etag.hexdigest()}"')
        self.send_header("Content-Length", len(data) - start)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(
                    (data[::-1] if name == mirror.corrupt else data)[start:][: mirror.stall_at]
                )
            if mirror.stall_at and len(data) > mirror.stall_at:
                mirror.released.wait()

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mirror(cli, tiny_model, tmp_path, monkeypatch):
    """With the tiny model on it, and named to both the command line and this process."""
    with Mirror() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.publish("lab/tiny", tiny_model)
        cli.model = "lab/tiny"
        cli.env = {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path / "hub")}
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", cli.env["HF_HUB_CACHE"])
        yield server
        server.released.set()
        server.shutdown()


def test_a_model_and_an_embedder_come_by_name_and_then_need_no_network(cli, mirror, tiny_embedder):
    mirror.publish("lab/embedder", tiny_embedder, SECOND)
    cli.embedder = "lab/embedder"
    cli.encode(DOCS)
    assert cli.json("status")["model"] == f"lab/tiny@{FIRST}"
    assert {revision for method, revision, *_ in mirror.requests if method == "GET"} == {
        FIRST,
        SECOND,
    }

    mirror.is_down = True
    assert cli.encode(DOCS, "--store", "unpinned")["chunks"]["encoded"] == 1
    mirror.requests.clear()
    cli.model, cli.embedder = f"lab/tiny@{FIRST}", f"lab/embedder@{SECOND}"
    assert cli.encode(DOCS, "--store", "pinned")["chunks"]["encoded"] == 1
    assert cli.json("query", "ferry?")["sources"]
    assert mirror.requests == []


def write_reranker(folder, model, seed):
    """Its logit is the mean of an embedder's output."""
    graph = onnx.load(path := write_embedder(folder, model, seed) / "model.onnx")
    graph.graph.node.append(onnx.helper.make_node("ReduceMean", ["vectors"], ["logit"]))
    logit = onnx.helper.make_tensor_value_info("logit", onnx.TensorProto.FLOAT, [1, 1, 1])
    graph.graph.output[0].CopyFrom(logit)
    onnx.save(graph, path)
    return folder


def test_a_borrowed_tokenizer_and_a_reranker_stay_as_first_used_and_need_no_network(
    cli, mirror, tiny_model
):
    neox = "EleutherAI/gpt-neox-20b"
    mirror.publish(neox, {"tokenizer.json": (tiny_model / "tokenizer.json").read_bytes()})
    mirror.publish("lab/reranker", write_reranker(cli.folder / "first", tiny_model, seed=0))
    cli.model = write_model(cli.folder / "model", tiny(vocab_size=50288))
    (cli.model / "tokenizer.json").unlink()
    cli.encode(DOCS)
    ask = "query", "ferry?", "--reranker", "lab/reranker"
    sources = cli.json(*ask)["sources"]

    mirror.publish("lab/reranker", write_reranker(cli.folder / "next", tiny_model, seed=1), SECOND)
    mirror.publish(neox, {"tokenizer.json": b"{}"}, SECOND)
    for name in (neox, "lab/reranker"):  # as another program would
        assert hub.locate(name, ["tokenizer.json"], "model")[1] == f"{name}@{SECOND}"
    mirror.requests.clear()
    assert cli.json(*ask)["sources"] == sources
    assert mirror.requests == []


def test_an_embedders_modules_are_fetched_with_it(mirror, tiny_embedder):
    kinds = {"Transformer": "", "Pooling": "pool", "Dense": "dense"}
    modules = [{"type": f"sentence_transformers.{kind}", "path": kinds[kind]} for kind in kinds]
    files = {
        "modules.json": json.dumps(modules).encode(),
        "pool/config.json": b'{"pooling_mode": "max"}',
        "dense/config.json": b'{"bias": false}',
        "dense/model.safetensors": save({"linear.weight": np.ones((3, 8), np.float32)}),
    }
    mirror.publish("lab/dense", tiny_embedder)
    mirror.publish("lab/dense", files)
    assert Embedder(find_embedder("lab/dense"), 1, bulk=False).dimensions == 3


def test_with_no_network_the_error_names_the_builtin_model(cli, mirror):
    mirror.is_down = True
    write_files(cli.folder / "docs", DOCS)
    assert "--model builtin" in cli.fails("encode", "docs", "--model", "lab/tiny", exit=1)


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_an_interrupted_download_resumes(cli, mirror, tiny_model, takes_ranges):
    block = constants.DOWNLOAD_CHUNK_SIZE
    large = json.dumps(json.loads((tiny_model / "tokenizer.json").read_bytes())) + " " * 2 * block
    mirror.publish("lab/tiny", {"tokenizer.json": large.encode()})
    mirror.stall_at, mirror.takes_ranges = block + 1, takes_ranges
    write_files(cli.folder / "docs", DOCS)
    partial = cli.folder / "hub" / "models--lab--tiny" / ".partial" / FIRST / "tokenizer.json"
    with cli.start("encode", "docs", "--model", "lab/tiny", "--embedder", "none") as process:
        while process.poll() is None and not (partial.exists() and partial.stat().st_size >= block):
            time.sleep(0.02)
        process.kill()

    mirror.is_down = True
    with pytest.raises(DownloadError, match="network"):  # half a model is not taken for a whole
        hub.locate(f"lab/tiny@{FIRST}", ["config.json", "tokenizer.json"], "model")
    mirror.is_down, mirror.stall_at = False, None
    mirror.requests.clear()
    assert cli.encode(DOCS)["chunks"]["encoded"] == 1
    assert ("tokenizer.json", block * takes_ranges) in mirror.fetched()
    assert not partial.exists()


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_file_with_the_wrong_hash_is_deleted_and_reported(cli, mirror, tiny_model, name):
    mirror.corrupt = name
    write_files(cli.folder / "docs", DOCS)
    message = cli.fails("encode", "docs", "--model", "lab/tiny", "--embedder", "none", exit=1)
    assert f"{name} has the wrong hash" in message
    kept = [path.read_bytes() for path in (cli.folder / "hub").rglob("*") if path.is_file()]
    assert (tiny_model / name).read_bytes()[::-1] not in kept
    mirror.corrupt = None
    assert cli.encode(DOCS)["chunks"]["encoded"] == 1


def test_a_file_with_a_known_digest_must_exist_and_match(mirror):
    mirror.publish("lab/one", {"a.json": b"{}"})
    with pytest.raises(DownloadError, match="wrong hash"):
        hub.locate("lab/one", ["a.json"], "model", sha256={"a.json": "0" * 64})
    right = hashlib.sha256(b"{}").hexdigest()
    folder, _ = hub.locate("lab/one", ["a.json", "b.json"], "model", sha256={"a.json": right})
    assert [path.read_bytes() for path in folder.iterdir()] == [b"{}"]
    with pytest.raises(DownloadError, match=r"b\.json was not found"):
        hub.locate("lab/one", ["a.json", "b.json"], "model", sha256={"b.json": right})


def test_a_branch_is_followed_and_only_what_changed_is_fetched(mirror):
    for commit, data in ((FIRST, b"1"), (SECOND, b"2")):
        mirror.publish("lab/one", {"same": b"0", "changed": data}, commit)
        folder, pinned = hub.locate("lab/one", ["absent", "same", "changed"], "model")
        assert (pinned, (folder / "changed").read_bytes()) == (f"lab/one@{commit}", data)
    assert [name for name, _ in mirror.fetched()] == ["same", "changed", "changed"]


def test_a_cache_that_lists_no_absent_files_works_with_no_network(mirror):
    files = ["config.json", "optional.json"]
    located = hub.locate("lab/tiny", files, "model")
    shutil.rmtree(located[0].parents[1] / ".no_exist")
    mirror.is_down = True
    assert hub.locate("lab/tiny", files, "model") == located


@pytest.mark.parametrize("name", ["lab/absent", f"lab/tiny@{SECOND}", "lab/tiny@no-branch"])
def test_what_the_server_lacks_is_reported_and_not_remembered(mirror, tmp_path, name):
    with pytest.raises(DownloadError, match=r"not found.*check the name"):
        hub.locate(name, ["config.json"], "model")
    assert not (tmp_path / "hub").exists()


def test_no_name_leads_out_of_the_cache(mirror):
    for name, file in (("lab/tiny", "../config.json"), ("lab/tiny@../x", "config.json")):
        with pytest.raises(ModelError):
            hub.locate(name, [file], "model")
    assert mirror.requests == []


def test_a_download_is_one_task_with_its_total(mirror):
    class Recorder(Reporter):
        @contextmanager
        def task(self, *described):
            yield tasks.setdefault(described, []).append

    mirror.publish("lab/one", {"a": b"a" * 1_500_000, "b": b"b" * 2_600_000})
    tasks, context = {}, copy_context()
    context.run(hub.REPORTER.set, Recorder())
    context.run(hub.locate, "lab/one", ["a", "b"], "model")
    assert {task: sum(steps) for task, steps in tasks.items()} == {
        ("downloading the model", 4, "MB"): 4
    }
