"""The one place that picks an engine."""

import ctypes
import importlib.util
import os
import re
import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple

from statecache.engine.interface import Engine, Transformer
from statecache.errors import StatecacheError, UsageError, how_to_install
from statecache.model.config import Config
from statecache.model.folder import Model
from statecache.model.layers import Mamba1Layer
from statecache.model.weights import Weights
from statecache.settings import Precision, Settings

TRITON_MODULES = ("mamba_ssm", "triton", "einops")
NOT_BUILT = "was not built: install statecache's wheel, or install again with a C++ compiler"
NEEDS_TORCH = f"needs torch: {how_to_install('torch')}"


class Plan(NamedTuple):
    backend: str
    device: str
    precision: Precision
    reason: str = ""  # why `auto` fell back to the reference


def plan_engine(settings: Settings, config: Config | None = None) -> Plan:
    """Fill in what `settings` leaves open, without importing torch unless a GPU is likely.

    Without the model's `config`, only the machine counts.
    """
    backend, precision = settings.backend, settings.precision
    needs_native = backend == "native" or precision == "int8"
    if needs_native and backend not in ("auto", "native"):
        raise UsageError("--precision int8 needs --backend native: use fp32 or bf16")
    device = "cpu" if needs_native and settings.device == "auto" else torch_device(settings.device)
    torch_precision: Precision = precision or ("fp32" if device == "cpu" else "bf16")
    if backend == "reference":
        if not _torch_folder():
            raise UsageError(f"the reference back end {NEEDS_TORCH}")
        return Plan("reference", device, torch_precision)

    if needs_native or (backend == "auto" and device == "cpu"):
        fast = Plan("native", device, precision or "int8")
        obstacle = _against_native(device, precision, config)
    else:
        fast = Plan("mamba-ssm", device, torch_precision)
        obstacle = _against_mamba_ssm(device, config)
    if obstacle is None:
        return fast
    if needs_native:
        raise UsageError(f"the native back end, the one with int8 weights, {obstacle}")
    reason = f"the {fast.backend} back end {obstacle}"
    if backend != "auto":
        raise UsageError(reason)
    if not _torch_folder():
        cause = reason if obstacle == NOT_BUILT else reason.partition(":")[0]
        raise UsageError(f"{cause}. The slower reference back end {NEEDS_TORCH}")
    return Plan("reference", device, torch_precision, reason)


def engine_for(model: Model, settings: Settings) -> Engine:
    if not model.reader:
        return open_engine(model.weights, settings)
    from statecache.engine.hybrid import HybridEngine

    backend = plan_engine(settings, model.config).backend
    opener = partial(open_engine, settings=settings)
    return HybridEngine(model.weights, model.reader, backend, settings.threads, opener)


def open_engine(weights: Weights, settings: Settings) -> Transformer:
    plan = plan_engine(settings, weights.config)
    if plan.backend == "native":
        from statecache.engine.native.engine import NativeEngine

        return NativeEngine(weights, plan.precision, settings.threads)
    if plan.backend == "mamba-ssm":
        try:
            from statecache.engine.nn.fused.engine import FusedEngine
        except (ImportError, AttributeError) as error:
            raise StatecacheError(
                f"mamba-ssm's kernels cannot be loaded ({error}): "
                "install it again as docs/models.md says, or use --backend reference"
            ) from error
        return FusedEngine(weights, plan.device, plan.precision, settings.threads)
    from statecache.engine.nn.engine import TorchEngine

    return TorchEngine(weights, plan.device, plan.precision, settings.threads)


def torch_device(requested: str) -> str:
    if requested == "cpu" or (requested == "auto" and not _cuda_is_likely()):
        return "cpu"
    if not _torch_folder():
        raise UsageError(f"--device {requested} {NEEDS_TORCH}")
    import torch

    if int(requested.partition(":")[2] or 0) < torch.cuda.device_count():
        return "cuda" if requested == "auto" else requested
    if requested == "auto":
        return "cpu"
    raise UsageError(f"torch finds no device {requested} here: use --device cpu")


def _against_native(device: str, precision: str | None, config: Config | None) -> str | None:
    """What rules it out, as `reason: remedy`."""
    from statecache import kernels

    if device != "cpu":
        return "runs on the CPU only: leave out --device"
    if precision == "bf16":
        return "has no bf16: use --precision int8 or fp32"
    if config and isinstance(config.recurrent, Mamba1Layer):
        return "has no Mamba-1 layers: use --backend reference"
    if kernels.instruction_set() is None:
        return NOT_BUILT
    return None


def _against_mamba_ssm(device: str, config: Config | None) -> str | None:
    if not _torch_folder():
        return NEEDS_TORCH
    if device == "cpu":
        return "runs on a CUDA device only: use --device cuda, or leave out --backend"
    if config and not config.is_plain_mamba2:
        return "runs a plain Mamba-2 only: use --backend reference"
    if missing := [name for name in TRITON_MODULES if importlib.util.find_spec(name) is None]:
        return f"needs {', '.join(missing)}: docs/models.md says how to install it"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "needs a C compiler, as Triton builds its launchers with one: install gcc"
    import torch

    if torch.cuda.get_device_capability(device) < (8, 0):
        return "needs a GPU of compute capability 8.0 or later"
    return None


def _torch_folder() -> Path | None:
    """None if the extra is not installed. Looking does not import it."""
    spec = importlib.util.find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None


def _cuda_is_likely() -> bool:
    """Ask torch's files and the driver itself: importing torch costs more than a whole query."""
    if not (folder := _torch_folder()):
        return False
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        is_cpu_build = re.search(r"^cuda\b.*= None", (folder / "version.py").read_text(), re.M)
    except OSError:
        return False
    return not is_cpu_build and driver.cuInit(0) == 0
