# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""What a block does between its matrix products and its scan. The twins are in nn/mamba2.py.

Matrix products see a batch ragged, as (tokens, width), and so spend nothing on padding. The scan
needs it padded, as (batch, length, width). These kernels pad and unpad as they go.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from statecache.engine.nn.parts import RMSNorm

TILE_TOKENS = 8
TILE_CHANNELS = 512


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
