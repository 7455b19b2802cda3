"""torch is an extra. These machines have a GPU's driver, and no torch or one for CPUs."""

import sys
from types import SimpleNamespace

import pytest
from support import family, needs_kernels, write_files, write_tiny_reader

from statecache.engine import plan
from statecache.errors import UsageError
from statecache.settings import Settings

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; import statecache.cli as cli; cli.main()"


@pytest.fixture
def _without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(plan.ctypes, "CDLL", lambda name: SimpleNamespace(cuInit=lambda flags: 0))


@needs_kernels
@pytest.mark.usefixtures("_without_torch")
def test_auto_uses_the_cpu():
    assert plan.plan_engine(Settings()) == ("native", "cpu", "int8", "")


@pytest.mark.usefixtures("_without_torch")
@pytest.mark.parametrize(("cuda", "is_likely"), [("None", False), ("'12.8'", True)])
def test_only_a_torch_built_for_cuda_is_worth_importing(tmp_path, monkeypatch, cuda, is_likely):
    version = f"debug = False\ncuda: Optional[str] = {cuda}\nhip: Optional[str] = None\n"
    write_files(tmp_path, {"torch/__init__.py": "raise SystemExit", "torch/version.py": version})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch")
    assert plan._cuda_is_likely() == is_likely


@pytest.mark.usefixtures("_without_torch")
@pytest.mark.parametrize(
    ("options", "config"),
    [
        ({"backend": "reference"}, None),
        ({"backend": "mamba-ssm"}, None),
        ({"device": "cuda"}, None),
        ({"precision": "bf16"}, None),
        ({}, family("mamba")),
    ],
)
def test_what_needs_it_names_the_extra(options, config):
    with pytest.raises(UsageError, match=r"needs torch: .* with its `torch` extra"):
        plan.plan_engine(Settings(**options), config)


@needs_kernels
def test_a_reader_encodes_and_answers(cli, tiny_llama):
    cli.model = write_tiny_reader(cli.folder / "reader", tiny_llama)
    cli.env = {"STATECACHE_DEVICE": "auto"}
    cli.encode({"a.txt": "The ferry leaves at dawn."}, python=("-c", WITHOUT_TORCH))
    assert cli.json("query", "ferry?", python=("-c", WITHOUT_TORCH))["backend"] == "native"


@needs_kernels
def test_a_store_made_in_bf16_answers_from_chunks_without_a_state(cli):
    cli.encode({"a.txt": "The ferry leaves."}, "--precision", "bf16", "--max-state-size", "0")
    result = cli("query", "ferry?", python=("-c", WITHOUT_TORCH))
    assert "a.txt" in result.stdout
    assert "cannot make states in bf16" in result.stderr
