"""The attention layer, with grouped keys and rotary positions."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from statecache.engine.nn.memory import Arrangement, Frame, Keys
from statecache.engine.nn.parts import is_token
from statecache.model.config import Config
from statecache.model.layers import AttentionLayer


class Attention(nn.Module):
    def __init__(self, config: Config, layer: AttentionLayer) -> None:
        super().__init__()
        self.layer = layer
        self.q_proj = nn.Linear(config.d_model, layer.heads * layer.head_dim, bias=False)
        self.k_proj = nn.Linear(config.d_model, layer.kv_heads * layer.head_dim, bias=False)
        self.v_proj = nn.Linear(config.d_model, layer.kv_heads * layer.head_dim, bias=False)
        self.o_proj = nn.Linear(layer.heads * layer.head_dim, config.d_model, bias=False)

    def forward(
        self, hidden: Tensor, frame: Frame, keys: Tensor, values: Tensor, head_bias: Tensor
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """`keys` and `values` are the earlier tokens'. Returns those of `hidden`'s too."""
        assert frame.turns
        assert frame.bias is not None
        hidden = hidden.to(self.q_proj.weight.dtype)
        q, k, v = (
            project(hidden).float().unflatten(-1, (-1, self.layer.head_dim)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = _rotated(q, *frame.turns), _rotated(k, *frame.turns)
        seen = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        bias = frame.bias
        if first := head_bias.shape[-1]:
            by_head = head_bias.repeat_interleave(q.shape[1] // k.shape[1], 1)[:, :, None]
            bias = bias + F.pad(by_head, (0, seen[0].shape[2] - first))
        y = F.scaled_dot_product_attention(q, *seen, bias, scale=self.layer.scale, enable_gqa=True)
        return self.o_proj(y.transpose(1, 2).flatten(2).to(hidden.dtype)), (k, v)


def frame_for(
    layer: AttentionLayer, start: Keys, lengths: Tensor, length: int, given: Arrangement | None
) -> Frame:
    steps = torch.arange(length, device=lengths.device)
    positions, visible = given or (start.position[:, None] + steps, steps[:, None] >= steps)
    angles = positions[:, None, :, None] * start.bias.new_tensor(layer.frequencies * 2)
    own = torch.where(visible, 0, -torch.inf).expand(len(lengths), -1, -1)
    bias = torch.cat([start.bias[:, None].expand(-1, length, -1), own], -1)
    return Frame(lengths, (angles.cos(), angles.sin()), bias[:, None])


def extended(start: Keys, keys: Tensor, values: Tensor, lengths: Tensor) -> Keys:
    bias = torch.where(is_token(lengths, keys.shape[-2]), 0, -torch.inf)
    return Keys(
        torch.cat([start.keys, keys], -2),
        torch.cat([start.values, values], -2),
        start.head_bias,
        torch.cat([start.bias, bias], -1),
        start.position + lengths,
    )


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin
