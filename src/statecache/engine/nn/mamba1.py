"""The Mamba-1 layer. Every value of its state has its own decay, so it goes token by token."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from statecache.engine.nn.memory import Frame
from statecache.engine.nn.parts import Convolution, is_token
from statecache.model.config import Config
from statecache.model.layers import Mamba1Layer
from statecache.model.state import Recurrent


class Mamba1(nn.Module):
    def __init__(self, config: Config, layer: Mamba1Layer) -> None:
        super().__init__()
        self.layer = layer
        self.widths = [layer.dt_rank, layer.d_state, layer.d_state]  # dt, B, C
        self.in_proj = nn.Linear(config.d_model, 2 * layer.d_inner, bias=False)
        self.conv1d = Convolution(layer.d_inner, layer.d_conv, layer.conv_bias)
        self.x_proj = nn.Linear(layer.d_inner, sum(self.widths), bias=False)
        self.dt_proj = nn.Linear(layer.dt_rank, layer.d_inner)
        self.A_log = nn.Parameter(torch.zeros(layer.d_inner, layer.d_state))
        self.D = nn.Parameter(torch.ones(layer.d_inner))
        self.out_proj = nn.Linear(layer.d_inner, config.d_model, bias=False)

    def forward(
        self, hidden: Tensor, frame: Frame, ssm: Tensor, tail: Tensor
    ) -> tuple[Tensor, Recurrent[Tensor]]:
        dtype = self.in_proj.weight.dtype
        x, z = self.in_proj(hidden.to(dtype)).chunk(2, -1)
        x, tail = self.conv1d(x, frame.lengths, tail)
        dt, B, C = self.x_proj(x).float().split(self.widths, -1)
        if (eps := self.layer.inner_norm_eps) is not None:
            dt, B, C = (F.rms_norm(part, part.shape[-1:], eps=eps) for part in (dt, B, C))
        dt = F.softplus(self.dt_proj(dt)) * is_token(frame.lengths, x.shape[1])[..., None]
        A = -self.A_log.exp().T  # (d_state, d_inner), like a row of the state

        state, outputs = ssm[:, 0], []
        by_token = (part[:, :, None].unbind(1) for part in (dt, dt * x, B, C))
        for dt_t, input_t, B_t, C_t in zip(*by_token, strict=True):
            state = torch.addcmul((dt_t * A).exp() * state, B_t.mT, input_t)
            outputs.append(C_t @ state)
        y = (torch.cat(outputs, 1) + self.D * x) * F.silu(z.float())
        log_decay = (A * dt.sum(1, keepdim=True)).flatten(1)
        return self.out_proj(y.to(dtype)), Recurrent(state[:, None], tail, log_decay)
