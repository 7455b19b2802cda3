"""A reader's forward pass, with gradients. It computes what engine/hybrid.py does.

A batch's tokens go through the matrices packed, with no padding. For attention each question has a
row, in which its answer and its quotations branch from it under one mask, and share one copy of
the chunks' keys and values.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from statecache.arrays import rotated
from statecache.compose.head_states import MASKED, as_tokens
from statecache.model.config import EMBEDDINGS, FINAL_NORM, HEAD
from statecache.model.reader import adapted_weights
from statecache.model.weights import Weights


class Rows(NamedTuple):
    """`tokens` are padded to a round number."""

    tokens: Tensor  # (tokens,)
    positions: Tensor  # (tokens,)
    packed: Tensor  # (rows, length): where each lies among the tokens
    unpacked: Tensor  # (tokens,): the way back, into rows · length
    visible: Tensor  # (rows, length, length)
    prompts: Tensor  # (rows, longest): the last tokens of each question, into rows · length


class Pools(NamedTuple):
    """What each row is read from. The first axis of keys and values is that of `kv_heads`."""

    keys: Tensor  # (kv heads, rows, tokens, head_dim), the prefix's first
    values: Tensor
    bias: Tensor  # (rows, tokens)
    regions: Tensor  # (rows, tokens, regions): one-hot, and zero for padding
    states: Tensor  # (rows, state heads, head_dim + 1, d_state), composed
    positions: Tensor  # (rows,), of the question's first token


class Heads(NamedTuple):
    """While they are being chosen, every head is of both kinds, and `gates` mix the two."""

    kv: Sequence[int]
    state: Sequence[int]
    gates: Tensor | None = None


class Network:
    def __init__(self, weights: Weights, device: str, dtype: torch.dtype) -> None:
        def load(*names: str, dtype: torch.dtype = dtype) -> Tensor:
            return torch.cat([torch.tensor(weights[name]) for name in names]).to(device, dtype)

        self.config = config = weights.config
        assert config.attention
        self.layer, self.device, self.dtype = config.attention, device, dtype
        self.frequencies = torch.tensor(self.layer.frequencies, device=device)
        self.matrices = {name: load(*members) for name, members in adapted_weights(config.layers)}
        self._vectors = {  # the blocks' biases, and the gains of their norms
            name.removeprefix("backbone.layers."): load(name, dtype=torch.float32)
            for name, shape in config.tensor_shapes().items()
            if len(shape) == 1
        }
        self._embeddings = load(EMBEDDINGS)
        self._head = self._embeddings if config.tied else load(HEAD)

    def forward(
        self,
        parameters: Mapping[str, Tensor],
        heads: Heads,
        prefix: Tensor,
        pools: Pools,
        rows: Rows,
    ) -> tuple[Tensor, Tensor]:
        """Each token's last residual, and the questions' attention as the pointer takes it.

        `prefix` has its keys and values in all heads, (2, heads, tokens, head_dim).
        """

        def linear(name: str, x: Tensor) -> Tensor:
            """A frozen matrix plus its LoRA."""
            x = x.to(self.dtype)
            down, up = (parameters[f"adapter.{name}.{it}"].to(x.dtype) for it in ("down", "up"))
            return F.linear(x, self.matrices[name]) + F.linear(F.linear(x, down), up)

        attend = _Attention(self, parameters, heads, prefix, pools, rows)
        residual = self._embeddings[rows.tokens].float() * self.config.embedding_scale
        scale, (cos, sin) = self.config.residual_scale, self._rotary(rows.positions)
        for at in range(self.config.layers):
            qkv = linear(f"{at}.qkv_proj", self._rms_norm(residual, f"{at}.norm.weight"))
            first, second = self._by_head(at, qkv).chunk(2, -1)
            qkv = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
            update = linear(f"{at}.o_proj", attend(at, qkv.to(self.dtype)))
            residual = residual.add(update, alpha=scale)
            normed = self._rms_norm(residual, f"{at}.mlp_norm.weight")
            gate, up = linear(f"{at}.gate_up_proj", normed).chunk(2, -1)
            residual = residual.add(linear(f"{at}.down_proj", F.silu(gate) * up), alpha=scale)
        return residual, torch.cat(attend.by_region, 1).float()

    def logits(self, residual: Tensor) -> Tensor:
        normed = self._rms_norm(residual, FINAL_NORM) * self.config.logit_scale
        return F.linear(normed.to(self.dtype), self._head).float()

    def tensor(self, values: object) -> Tensor:
        return torch.as_tensor(np.asarray(values), device=self.device)

    def _by_head(self, at: int, qkv: Tensor) -> Tensor:
        """(tokens, heads of q, k and v, head_dim), with the layer's biases and norms."""
        layer = self.layer
        if layer.qkv_bias:
            qkv = qkv + torch.cat([self._vectors[f"{at}.mixer.{it}_proj.bias"] for it in "qkv"])
        qkv = qkv.unflatten(1, (-1, layer.head_dim))
        if not layer.qk_norm:
            return qkv
        q, k, v = qkv.float().split([layer.heads, layer.kv_heads, layer.kv_heads], 1)
        q = self._rms_norm(q, f"{at}.mixer.q_norm.weight")
        return torch.cat([q, self._rms_norm(k, f"{at}.mixer.k_norm.weight"), v], 1)

    def _rms_norm(self, x: Tensor, name: str) -> Tensor:
        gain = self._vectors[name]
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.config.norm_eps) * gain

    def _rotary(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, (tokens, heads of q, k and v, head_dim / 2). v is not rotated."""
        count = self.layer.heads + 2 * self.layer.kv_heads
        is_rotated = torch.arange(count, device=self.device) < count - self.layer.kv_heads
        angles = positions[:, None, None] * is_rotated[:, None] * self.frequencies
        return angles.cos(), angles.sin()


class _Attention:
    """Of one batch, a key-value head at a time. Its queries lie by token, and then by head."""

    def __init__(
        self,
        network: Network,
        parameters: Mapping[str, Tensor],
        heads: Heads,
        prefix: Tensor,
        pools: Pools,
        rows: Rows,
    ) -> None:
        self._layer, self._heads, self._pools, self._rows = network.layer, heads, pools, rows
        self._group, dtype = network.layer.heads // network.layer.kv_heads, network.dtype
        self._prefix = [part.expand(len(rows.packed), -1, -1, -1).unbind(1) for part in prefix]
        self.by_region: list[Tensor] = []

        own = torch.where(rows.visible, 0, MASKED).to(dtype).repeat_interleave(self._group, 1)
        self._chunks_mask = _with_bias(pools.bias.to(dtype), own)
        self._prefix_mask = F.pad(own, (prefix[0].shape[1], 0))
        self._padding = torch.where(pools.bias > MASKED, 0, MASKED).to(dtype)[:, None]
        if heads.state:
            angles = pools.positions[:, None, None, None] * network.frequencies
            keys = rotated(parameters["adapter.W_C"], angles)
            columns = keys, *as_tokens(pools.states, parameters["memory.unit"])
            self._columns = [part.to(dtype).unbind(1) for part in columns]

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        rows, kv_heads, heads = self._rows, self._layer.kv_heads, self._heads
        by_row = qkv.index_select(0, rows.packed.flatten()).unflatten(0, rows.packed.shape)
        parts = by_row.split([self._group] * kv_heads + [1] * 2 * kv_heads, 2)
        outputs = []
        for at in range(kv_heads):
            head = layer * kv_heads + at
            q, k, v = (part.flatten(1, 2) for part in parts[at::kv_heads])
            if heads.gates is not None:
                gate = heads.gates[head].to(q.dtype)
                y = torch.lerp(self._to_state(head, q, k, v), self._to_chunks(head, q, k, v), gate)
            else:
                y = (self._to_chunks if head in heads.kv else self._to_state)(head, q, k, v)
            outputs.append(y.reshape(rows.packed.numel(), -1))
        return torch.cat(outputs, 1).index_select(0, rows.unpacked)

    def _to_chunks(self, head: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        pools, at = self._pools, self._heads.kv.index(head)
        prompts = self._rows.prompts
        asking = q.reshape(-1, self._group, q.shape[-1]).index_select(0, prompts.flatten())
        asking = asking.unflatten(0, prompts.shape).transpose(1, 2).flatten(1, 2)
        scores = torch.baddbmm(self._padding, asking, pools.keys[at].mT, alpha=self._layer.scale)
        self.by_region.append((scores.softmax(-1) @ pools.regions).unflatten(1, (self._group, -1)))
        return self._attend(q, [pools.keys[at], k], [pools.values[at], v], self._chunks_mask)

    def _to_state(self, head: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = [self._prefix[0][head], k], [self._prefix[1][head], v]
        mask = self._prefix_mask
        if head in self._heads.state:
            at = self._heads.state.index(head)
            column_keys, column_values, bias = (part[at] for part in self._columns)
            keys, values = [column_keys, *keys], [column_values, *values]
            mask = _with_bias(bias, mask)
        return self._attend(q, keys, values, mask)

    def _attend(self, q: Tensor, keys: list[Tensor], values: list[Tensor], mask: Tensor) -> Tensor:
        """On a CPU, the backward pass of torch's own attention takes three times as long."""
        scores = torch.baddbmm(mask, q, torch.cat(keys, 1).mT, alpha=self._layer.scale)
        return scores.softmax(-1) @ torch.cat(values, 1)


def _with_bias(bias: Tensor, mask: Tensor) -> Tensor:
    return torch.cat([bias[:, None].expand(-1, mask.shape[1], -1), mask], -1)


def round_up(size: int, unit: int) -> int:
    """Each new shape costs a kernel, so sizes are rounded."""
    return int(size + -size % unit)
