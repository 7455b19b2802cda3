"""Which engine runs, on machines that are only described."""

import pytest
import torch

from statecache.engine import plan as planning
from statecache.errors import UsageError
from statecache.maintain.doctor import examine
from statecache.settings import Settings
from statecache.settings.overrides import Overrides


@pytest.fixture(autouse=True)
def _a_gpu_with_all_it_needs(monkeypatch):
    monkeypatch.setattr(planning, "_cuda_is_likely", lambda: True)
    monkeypatch.setattr(planning, "TRITON_MODULES", ("torch",))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setenv("CC", "cc")


def test_a_gpu_gets_mamba_ssm_unless_the_reference_is_asked_for():
    assert planning.plan_engine(Settings()) == ("mamba-ssm", "cuda", "bf16", "")
    assert planning.plan_engine(Settings(backend="reference")) == ("reference", "cuda", "bf16", "")


@pytest.mark.parametrize("lack", ["absent_module", "C compiler", "compute capability"])
def test_auto_says_why_it_falls_back_and_asking_is_an_error(monkeypatch, lack):
    if lack == "absent_module":
        monkeypatch.setattr(planning, "TRITON_MODULES", ("torch", lack))
    elif lack == "C compiler":
        monkeypatch.setenv("CC", "")
        monkeypatch.setenv("PATH", "")
    else:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    plan = planning.plan_engine(Settings())
    assert (plan.backend, plan.device, lack in plan.reason) == ("reference", "cuda", True)
    with pytest.raises(UsageError, match=lack):
        planning.plan_engine(Settings(backend="mamba-ssm"))


@pytest.mark.parametrize(
    ("options", "advice"), [({"device": "cpu"}, "--device cuda"), ({"precision": "int8"}, "bf16")]
)
def test_mamba_ssm_refuses_what_it_cannot_do(options, advice):
    with pytest.raises(UsageError, match=advice):
        planning.plan_engine(Settings(backend="mamba-ssm", **options))


def test_doctor_says_why_the_reference_runs(tmp_path, tiny_model):
    overrides = Overrides({"device": "cpu", "precision": "bf16", "model": str(tiny_model)})
    details = {check.name: check.detail for check in examine(tmp_path, overrides).checks}
    assert "reference on cpu, bf16 weights, because the native back end has" in details["back end"]
