"""The forward pass of nn/mamba2.py, on the same weights, as a few kernels a block."""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from statecache.engine.nn.fused import borrowed, layer_kernels
from statecache.engine.nn.fused.layer_kernels import Layout
from statecache.engine.nn.mamba2 import Mamba2
from statecache.engine.nn.model import Block, LanguageModel
from statecache.model.state import Recurrent

Keep = Callable[[int, Tensor], object]  # takes a layer's number and its new ssm


class Pass(NamedTuple):
    residual: Tensor  # (tokens, d_model), after the last block
    conv: Tensor  # (batch, layers, channels, d_conv - 1)
    log_decay: Tensor  # (batch, layers, heads)


class FusedMamba2:
    @torch.no_grad()
    def __init__(self, model: LanguageModel) -> None:
        self._embeddings = model.backbone.embeddings.weight
        self._blocks = [_FusedBlock(cast(Block, block)) for block in model.backbone.layers]
        self._A = torch.stack([block.A for block in self._blocks])

    @torch.inference_mode()
    def __call__(
        self, tokens: Tensor, layout: Layout, start: Recurrent[Tensor], keep: Keep
    ) -> Pass:
        """Read ragged `tokens`, (tokens,), from `start`, whose leading axes are (batch, layers).

        Each layer's ssm goes to `keep` at once, as a batch's states may not fit in float32.
        A padded length of 1 overwrites `start.ssm`.
        """
        update = F.embedding(tokens, self._embeddings)
        residual = torch.zeros_like(update, dtype=torch.float32)
        tails, time_steps = [], []
        starts = zip(self._blocks, start.ssm.unbind(1), start.conv.unbind(1), strict=True)
        for layer, (block, ssm, tail) in enumerate(starts):
            update, ssm, tail, dt = block(residual, update, layout, ssm, tail)
            keep(layer, ssm)
            tails.append(tail)
            time_steps.append(dt)
        log_decay = self._A * torch.stack(time_steps, 1).sum(2)
        return Pass(residual + update, torch.stack(tails, 1), log_decay)


class _FusedBlock:
    def __init__(self, block: Block) -> None:
        self._norm, self._mixer = block.norm, cast(Mamba2, block.mixer)
        conv = self._mixer.conv1d
        self._taps = conv.weight[:, 0].T.flip(0).contiguous()
        self._conv_bias = torch.zeros_like(self._taps[0]) if conv.bias is None else conv.bias
        self.A = -self._mixer.A_log.exp()
        self._zero = self.A.new_zeros(())

    def __call__(
        self, residual: Tensor, update: Tensor, layout: Layout, ssm: Tensor, tail: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Adds the previous block's `update` to `residual`. Returns its own, ssm, tail and dt."""
        mixer, sizes = self._mixer, self._mixer.layer
        hidden = layer_kernels.add_and_normalise(residual, update, self._norm)
        z, xBC, dt = F.linear(hidden, mixer.in_proj.weight).split(mixer.widths, -1)

        xBC, tail = layer_kernels.convolve(xBC, self._taps, self._conv_bias, tail, layout)
        dt = layer_kernels.time_steps(dt, mixer.dt_bias, (sizes.dt_min, sizes.dt_max), layout)
        x, BC = xBC.tensor_split([sizes.d_inner], -1)
        x = x.unflatten(-1, (sizes.heads, sizes.head_dim))
        B, C = BC.unflatten(-1, (2, sizes.groups, sizes.d_state)).unbind(2)
        if layout.length == 1:
            y = borrowed.step(x, dt, self.A, B, C, mixer.D, self._zero, ssm)
        else:
            y, ssm = borrowed.scan(x, dt, self.A, B, C, mixer.D, ssm)

        y = layer_kernels.gate_and_normalise(y.contiguous(), z, mixer.norm, layout)
        return F.linear(y, mixer.out_proj.weight), ssm, tail, dt
