"""The two operations that mamba-ssm provides, imported without the rest of it."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import triton
from torch import Tensor

PACKAGE = "mamba_ssm"
BLOCK_TOKENS = 256


def _tile(m: int, n: int, k: int, **launch: int) -> triton.Config:
    return triton.Config({"BLOCK_SIZE_M": m, "BLOCK_SIZE_N": n, "BLOCK_SIZE_K": k}, **launch)


# Left alone, these kernels compile and time 42 configurations in every new process. These were not
# chosen by measurement. The scan multiplies in TF32, even with float32 weights.
CONFIGURATIONS = {
    ("ssd_chunk_state", "_chunk_cumsum_fwd_kernel"): triton.Config({"BLOCK_SIZE_H": 8}),
    ("ssd_chunk_state", "_chunk_state_fwd_kernel"): _tile(64, 128, 32, num_stages=4, num_warps=4),
    ("ssd_state_passing", "_state_passing_fwd_kernel"): triton.Config({"BLOCK_SIZE": 1024}),
    ("ssd_bmm", "_bmm_chunk_fwd_kernel"): _tile(64, 64, 32, num_stages=4, num_warps=4),
    ("ssd_chunk_scan", "_chunk_scan_fwd_kernel"): _tile(64, 64, 32, num_stages=3, num_warps=4),
}


@contextmanager
def bare_package() -> Iterator[None]:
    """Within this, mamba-ssm's modules import without its `__init__`, and as private copies.

    That file needs the compiled extension and transformers. Whoever else imports the package,
    before or after, gets it whole and unchanged.
    """
    theirs = _take_modules()
    try:
        spec = importlib.util.find_spec(PACKAGE)
        if spec is None:
            raise ModuleNotFoundError(f"No module named {PACKAGE!r}")
        sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
        yield
    finally:
        _take_modules()
        sys.modules.update(theirs)


def _take_modules() -> dict[str, ModuleType]:
    return {n: sys.modules.pop(n) for n in list(sys.modules) if n.partition(".")[0] == PACKAGE}


def _operation(module: str, name: str) -> triton.KernelInterface:
    return getattr(importlib.import_module(f"{PACKAGE}.ops.triton.{module}"), name)


with bare_package():
    _chunk_scan = _operation("ssd_combined", "mamba_chunk_scan_combined")
    _state_update = _operation("selective_state_update", "selective_state_update")
    for _kernel, _configuration in CONFIGURATIONS.items():
        _operation(*_kernel).configs = [_configuration]


def scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """As nn.mamba2.scan, with D·x added to y."""
    block = min(BLOCK_TOKENS, max(32, triton.next_power_of_2(x.shape[1])))
    return _chunk_scan(x, dt, A, B, C, block, D=D, initial_states=state, return_final_states=True)


def step(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    no_bias: Tensor,
    state: Tensor,
) -> Tensor:
    """The same for a length of 1, but it overwrites `state`. `no_bias` is a scalar zero."""
    heads, head_dim, d_state = state.shape[1:]
    # Strides of 0 tell the kernel that a head has one decay. It fails if the bias is left out.
    y = _state_update(
        state,
        x[:, 0],
        dt[:, 0, :, None].expand(-1, -1, head_dim),
        A[:, None, None].expand(-1, head_dim, d_state),
        B[:, 0],
        C[:, 0],
        D=D[:, None].expand(-1, head_dim),
        dt_bias=no_bias.expand(heads, head_dim),
    )
    return y[:, None]
