# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Quantising and mixing int8 states, each in one pass. The twins are in nn/packing.py."""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from statecache.engine.nn.transfer import Tensors, upload

SMALLEST_NORMAL = tl.constexpr(float(np.finfo(np.float32).smallest_normal))
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves a float32 no bits for a fraction


def quantize(ssm: Tensor, values: Tensor, scales: Tensor) -> None:
    """From (batch, heads, head_dim, d_state) into one layer of `values` and of `scales`."""
    batch, heads, *shape = ssm.shape
    strides = (values.stride(0), scales.stride(0))
    _quantize[(heads, batch)](ssm, values, scales, *strides, *shape, *_blocks(shape), num_warps=8)


def add_ssms(total: Tensor, weights: Tensor, states: Sequence[Tensors]) -> None:
    """total += Σ_k weights[k]·ssm_k, reading each state where it lies."""
    layers, heads, *shape = total.shape
    addresses = np.array([[s["ssm"].data_ptr(), s["ssm_scale"].data_ptr()] for s in states])
    table = upload(addresses, total.device)
    _add_ssms[(layers * heads,)](
        total, weights, table, len(states), *shape, *_blocks(shape), num_warps=8
    )


def _blocks(shape: Sequence[int]) -> list[int]:
    return [triton.next_power_of_2(size) for size in shape]


@triton.jit
def _quantize(
    ssm, values, scales, VALUES_STRIDE: tl.constexpr, SCALES_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr, D_STATE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    head, sequence = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    at, inside = (head * HEAD_DIM + row) * D_STATE + column, (row < HEAD_DIM) & (column < D_STATE)
    state = tl.load(ssm + sequence * tl.num_programs(0) * HEAD_DIM * D_STATE + at, inside, 0)
    # A maximum passes over NaN, which must spoil the scale instead.
    peak = tl.max(tl.where(state == state, tl.abs(state), float("inf")), 0, keep_dims=True)
    scale = tl.div_rn(peak, 127.0)
    scale = tl.where(scale < SMALLEST_NORMAL, 0, scale)
    rounded = (tl.div_rn(state, tl.where(scale > 0, scale, 1)) + ROUNDER) - ROUNDER
    tl.store(values + sequence * VALUES_STRIDE + at, rounded.to(tl.int8), inside)
    tl.store(scales + sequence * SCALES_STRIDE + head * D_STATE + column, scale, column < D_STATE)


@triton.jit(do_not_specialize=["count"])
def _add_ssms(
    total, weights, table, count,
    HEAD_DIM: tl.constexpr, D_STATE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)  # counted through all the layers
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    at, inside = (head * HEAD_DIM + row) * D_STATE + column, (row < HEAD_DIM) & (column < D_STATE)
    result = tl.load(total + at, inside)
    for k in range(count):
        # Each part is an allocation of its own, so it is aligned for wide loads.
        values = tl.multiple_of(tl.load(table + 2 * k).to(tl.pointer_type(tl.int8)), 16)
        scales = tl.multiple_of(tl.load(table + 2 * k + 1).to(tl.pointer_type(tl.float32)), 16)
        weight = tl.load(weights + k * tl.num_programs(0) + head)
        factor = weight * tl.load(scales + head * D_STATE + column, column < D_STATE)
        result += factor * tl.load(values + at, inside).to(tl.float32)
    tl.store(total + at, result, inside)
