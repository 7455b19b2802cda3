"""The one place that picks an engine."""

import ctypes
import importlib.metadata
from typing import NamedTuple

from statecache.config import Settings
from statecache.engine.interface import Engine
from statecache.errors import UsageError
from statecache.model.weights import Weights


class Plan(NamedTuple):
    backend: str
    device: str
    precision: str


def plan_engine(settings: Settings) -> Plan:
    """Fill in what `settings` leaves open, without importing torch unless a GPU is likely."""
    from statecache import kernels

    backend, precision = settings.backend, settings.precision
    needs_native = backend == "native" or precision == "int8"
    device = "cpu" if needs_native and settings.device == "auto" else torch_device(settings.device)
    obstacle = (
        "runs on the CPU only: leave out --device" if device != "cpu"
        else "has no bf16: use --precision int8 or fp32" if precision == "bf16"
        else "was not built: install statecache again with a C++ compiler present"
        if kernels.instruction_set() is None
        else None
    )  # fmt: skip
    if needs_native and backend == "reference":
        raise UsageError("--precision int8 needs --backend native: use fp32 or bf16")
    if needs_native and obstacle:
        raise UsageError(f"the native back end, the one with int8 weights, {obstacle}")
    if backend == "reference" or obstacle:
        return Plan("reference", device, precision or ("fp32" if device == "cpu" else "bf16"))
    return Plan("native", device, precision or "int8")


def open_engine(weights: Weights, settings: Settings) -> Engine:
    plan = plan_engine(settings)
    if plan.backend == "native":
        from statecache.engine.native.engine import NativeEngine

        return NativeEngine(weights, plan.precision, settings.threads)
    from statecache.engine.nn.engine import TorchEngine

    return TorchEngine(weights, plan.device, plan.precision, settings.threads)


def torch_device(requested: str) -> str:
    if requested == "cpu" or (requested == "auto" and not _cuda_is_likely()):
        return "cpu"
    import torch

    if int(requested.partition(":")[2] or 0) < torch.cuda.device_count():
        return "cuda" if requested == "auto" else requested
    if requested == "auto":
        return "cpu"
    raise UsageError(f"torch finds no device {requested} here: use --device cpu")


def _cuda_is_likely() -> bool:
    """Ask the driver itself: importing torch to ask costs more than a whole query."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return not importlib.metadata.version("torch").endswith("+cpu") and driver.cuInit(0) == 0
