"""Modules that several kinds of layer share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RMSNorm(nn.Module):
    """Normalises each of `groups` equal slices of the last axis, in float32."""

    def __init__(self, width: int, eps: float, groups: int = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps, self.groups = eps, groups

    def forward(self, x: Tensor) -> Tensor:
        x = x.float().unflatten(-1, (self.groups, -1))
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)
        return x.flatten(-2) * self.weight


class Convolution(nn.Module):
    """Causal and depthwise, with its SiLU."""

    def __init__(self, channels: int, taps: int, has_bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(channels, 1, taps))
        self.bias = nn.Parameter(torch.zeros(channels)) if has_bias else None

    def forward(self, x: Tensor, lengths: Tensor, tail: Tensor) -> tuple[Tensor, Tensor]:
        """`x`, (batch, length, channels), goes on from `tail`. Returns the next tail too."""
        taps, length = self.weight.shape[-1], x.shape[1]
        inputs = torch.cat([tail.mT.to(x.dtype), x], 1)  # (batch, taps - 1 + length, channels)
        out = sum(
            (inputs[:, tap : tap + length] * self.weight[:, 0, tap] for tap in range(taps)),
            start=x.new_zeros(()) if self.bias is None else self.bias,
        )
        newest = lengths[:, None] + torch.arange(taps - 1, device=lengths.device)
        tail = inputs.take_along_dim(newest[..., None], 1).mT
        return F.silu(out).to(x.dtype), tail.float()


class Mlp(nn.Module):
    def __init__(self, d_model: int, d_mlp: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(d_model, d_mlp, bias=False)
        self.up_proj = nn.Linear(d_model, d_mlp, bias=False)
        self.down_proj = nn.Linear(d_mlp, d_model, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(self.up_proj.weight.dtype)
        update: Tensor = self.down_proj(F.silu(self.gate_proj(hidden)) * self.up_proj(hidden))
        return update


def is_token(lengths: Tensor, length: int) -> Tensor:
    """(batch, length): False for padding."""
    return torch.arange(length, device=lengths.device) < lengths[:, None]
