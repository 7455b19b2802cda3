# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Triton kernels for all of a block but its matrix products and its scan, and for int8 states.

Their twins are in nn/mamba2.py and nn/packing.py. Matrix products see a batch ragged, as (tokens,
width), and so spend nothing on padding. The scan needs it padded, as (batch, length, width). These
kernels pad and unpad as they go.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from statecache.engine.nn.layers import RMSNorm
from statecache.engine.nn.transfer import Tensors, upload

TILE_TOKENS = 8
TILE_CHANNELS = 512
SMALLEST_NORMAL = tl.constexpr(float(np.finfo(np.float32).smallest_normal))
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves a float32 no bits for a fraction


class Layout(NamedTuple):
    bounds: Tensor  # (batch + 1,) int32: sequence i is the rows from bounds[i] to bounds[i + 1]
    length: int  # padded

    @property
    def batch(self) -> int:
        return len(self.bounds) - 1


def add_and_normalise(residual: Tensor, update: Tensor, norm: RMSNorm) -> Tensor:
    """Add `update` to `residual`, in place, and return its norm in the dtype of `update`."""
    tokens, width = residual.shape
    out, block = torch.empty_like(update), triton.next_power_of_2(width)
    _add_and_normalise[(tokens,)](
        residual, update, norm.weight, out, norm.eps, width, block, num_warps=_warps(block)
    )
    return out


def convolve(
    xBC: Tensor, weight: Tensor, bias: Tensor, tail: Tensor, layout: Layout
) -> tuple[Tensor, Tensor]:
    """The convolution of ragged `xBC` and its SiLU, padded; and the next tail.

    `weight` is (taps, channels), the newest token's first. `tail` is (batch, channels, taps - 1).
    """
    (taps, channels), tile = weight.shape, min(TILE_TOKENS, layout.length)
    out = xBC.new_empty(layout.batch, layout.length, channels)
    next_tail = tail.new_empty(tail.shape)
    grid = (triton.cdiv(channels, TILE_CHANNELS), layout.length // tile, layout.batch)
    _convolve[grid](
        *(xBC, layout.bounds, weight, bias, tail, out, next_tail),
        *(xBC.stride(0), tail.stride(0), channels, taps, triton.next_power_of_2(taps)),
        *(tile, TILE_CHANNELS),
    )
    return out, next_tail


def time_steps(raw: Tensor, bias: Tensor, limits: tuple[float, float], layout: Layout) -> Tensor:
    """dt from ragged `raw`, padded with zeros, which leave a state alone."""
    heads, tile = len(bias), min(TILE_TOKENS, layout.length)
    dt = bias.new_empty(layout.batch, layout.length, heads)
    _time_steps[(layout.length // tile, layout.batch)](
        *(raw, layout.bounds, bias, dt, *limits),
        *(raw.stride(0), heads, tile, triton.next_power_of_2(heads)),
    )
    return dt


def gate_and_normalise(y: Tensor, z: Tensor, norm: RMSNorm, layout: Layout) -> Tensor:
    """norm(y·silu(z)) for padded `y` and ragged `z`. Rows of no sequence are left unwritten."""
    out, width = z.new_empty(z.shape), z.shape[1] // norm.groups
    block = triton.next_power_of_2(width)
    _gate_and_normalise[(layout.length, layout.batch, norm.groups)](
        *(y, z, layout.bounds, norm.weight, out, norm.eps),
        *(z.stride(0), norm.groups, width, block),
        num_warps=_warps(block),
    )
    return out


def _warps(block: int) -> int:
    return min(max(block // 512, 1), 16)


@triton.jit
def _extent(bounds, sequence):
    """A sequence's first row and its number of tokens."""
    first = tl.load(bounds + sequence)
    return first, tl.load(bounds + sequence + 1) - first


@triton.jit
def _normalised(values, gain, eps, WIDTH: tl.constexpr):
    return values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gain


@triton.jit
def _add_and_normalise(residual, update, gain, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * WIDTH + column, column < WIDTH
    total = tl.load(residual + at, inside, 0) + tl.load(update + at, inside, 0).to(tl.float32)
    tl.store(residual + at, total, inside)
    tl.store(out + at, _normalised(total, tl.load(gain + column, inside), eps, WIDTH), inside)


@triton.jit
def _convolve(
    xBC, bounds, weight, bias, tail, out, next_tail,
    ROW_STRIDE: tl.constexpr, TAIL_STRIDE: tl.constexpr, CHANNELS: tl.constexpr,
    TAPS: tl.constexpr, AGES: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tile, sequence = tl.program_id(1), tl.program_id(2)
    first, count = _extent(bounds, sequence)
    # Four channels a thread, as for the float32 weights, or the tile would have to be reshuffled.
    channel = tl.max_contiguous(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 4)[None, :]
    token, inside = tile * TOKENS + tl.arange(0, TOKENS)[:, None], channel < CHANNELS
    xBC += first * ROW_STRIDE + channel
    # Both tails now point just past their newest input, where token 0 would be.
    tail += sequence * TAIL_STRIDE + (channel + 1) * (TAPS - 1)
    next_tail += (sequence * CHANNELS + channel + 1) * (TAPS - 1)

    total = tl.zeros((TOKENS, BLOCK), tl.float32) + tl.load(bias + channel, inside, 0)
    if tile * TOKENS < TAPS - 1:
        for back in tl.static_range(1, TAPS):
            tap = tl.load(weight + back * CHANNELS + channel, inside, 0)
            for reader in tl.static_range(back):  # the tokens whose tap falls in the tail
                total += tl.where(token == reader, tap * tl.load(tail + (reader - back), inside), 0)
    for back in tl.static_range(TAPS):
        source = token - back
        values = tl.load(xBC + source * ROW_STRIDE, inside & (source >= 0) & (source < count), 0)
        total += values.to(tl.float32) * tl.load(weight + back * CHANNELS + channel, inside, 0)
    row = sequence * tl.num_programs(1) * TOKENS + token
    tl.store(out + row * CHANNELS + channel, total * tl.sigmoid(total), inside)

    if tile == 0:
        age = 1 + tl.arange(0, AGES)[:, None]
        in_tail = inside & (age < TAPS)
        new = tl.load(xBC + (count - age) * ROW_STRIDE, in_tail & (age <= count), 0)
        kept = tl.load(tail + (count - age), in_tail & (age > count), 0)
        tl.store(next_tail - age, new.to(tl.float32) + kept, in_tail)


@triton.jit
def _time_steps(
    raw, bounds, bias, dt, least, most,
    ROW_STRIDE: tl.constexpr, HEADS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sequence, head = tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    first, count = _extent(bounds, sequence)
    token, inside = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], head < HEADS
    values = tl.load(raw + (first + token) * ROW_STRIDE + head, inside & (token < count), 0)
    values = values.to(tl.float32) + tl.load(bias + head, inside, 0)
    softplus = tl.maximum(values, 0) + tl.log(1 + tl.exp(-tl.abs(values)))
    limited = tl.clamp(softplus, least, most, propagate_nan=tl.PropagateNan.ALL)
    row = sequence * tl.num_programs(0) * TOKENS + token
    tl.store(dt + row * HEADS + head, tl.where(token < count, limited, 0), inside)


@triton.jit
def _gate_and_normalise(
    y, z, bounds, gain, out, eps,
    Z_STRIDE: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, sequence = tl.program_id(0), tl.program_id(1)
    first, count = _extent(bounds, sequence)
    if token < count:
        column, inside = tl.program_id(2) * WIDTH + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < WIDTH
        y += (sequence * tl.num_programs(0) + token) * GROUPS * WIDTH
        gate = tl.load(z + (first + token) * Z_STRIDE + column, inside, 0).to(tl.float32)
        gated = tl.load(y + column, inside, 0).to(tl.float32) * gate * tl.sigmoid(gate)
        result = _normalised(gated, tl.load(gain + column, inside), eps, WIDTH)
        tl.store(out + (first + token) * GROUPS * WIDTH + column, result, inside)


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
