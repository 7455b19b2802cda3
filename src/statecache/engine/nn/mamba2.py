"""The Mamba-2 layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from statecache.engine.nn.layers import Convolution, RMSNorm, is_token
from statecache.engine.nn.memory import Frame
from statecache.engine.nn.scan import scan, step
from statecache.model.config import Config
from statecache.model.layers import Mamba2Layer
from statecache.model.state import Recurrent


class Mamba2(nn.Module):
    def __init__(self, config: Config, layer: Mamba2Layer) -> None:
        super().__init__()
        self.layer = layer
        self.widths = [layer.d_inner, layer.channels, layer.heads]  # z, xBC, dt
        self.in_proj = nn.Linear(config.d_model, sum(self.widths), bias=False)
        self.conv1d = Convolution(layer.channels, layer.d_conv, layer.conv_bias)
        self.dt_bias = nn.Parameter(torch.zeros(layer.heads))
        self.A_log = nn.Parameter(torch.zeros(layer.heads))
        self.D = nn.Parameter(torch.ones(layer.heads))
        self.norm = RMSNorm(layer.d_inner, config.norm_eps, layer.groups)
        self.out_proj = nn.Linear(layer.d_inner, config.d_model, bias=False)

    def forward(
        self, hidden: Tensor, frame: Frame, ssm: Tensor, tail: Tensor
    ) -> tuple[Tensor, Recurrent[Tensor]]:
        layer, length = self.layer, hidden.shape[1]
        z, xBC, dt = self.in_proj(hidden.to(self.in_proj.weight.dtype)).split(self.widths, -1)

        xBC, tail = self.conv1d(xBC, frame.lengths, tail)
        x, BC = xBC.tensor_split([layer.d_inner], -1)
        x = x.unflatten(-1, (layer.heads, layer.head_dim))
        B, C = BC.unflatten(-1, (2, layer.groups, layer.d_state)).unbind(2)

        dt = F.softplus(dt.float() + self.dt_bias).clamp(layer.dt_min, layer.dt_max)
        dt = dt * is_token(frame.lengths, length)[..., None]
        A = -self.A_log.exp()
        y, ssm = (step if length == 1 else scan)(x, dt, A, B, C, ssm)

        y = (y + self.D[:, None] * x).flatten(2)
        y = self.norm(y * F.silu(z.float())).to(self.out_proj.weight.dtype)
        return self.out_proj(y), Recurrent(ssm, tail, A * dt.sum(1))
