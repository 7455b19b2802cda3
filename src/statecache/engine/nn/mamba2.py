"""The Mamba-2 language model. Its parameters carry the names of the transformers format."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from statecache.engine.nn.scan import scan, step
from statecache.model.config import Mamba2Config
from statecache.model.state import Recurrent, state_shapes
from statecache.model.weights import Weights

Memory = Recurrent[Tensor]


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


class Mixer(nn.Module):
    def __init__(self, config: Mamba2Config) -> None:
        super().__init__()
        self.config = config
        self.widths = [config.d_inner, config.channels, config.heads]  # z, xBC, dt
        self.in_proj = nn.Linear(config.d_model, sum(self.widths), bias=False)
        self.conv1d = nn.Conv1d(
            config.channels,
            config.channels,
            config.d_conv,
            groups=config.channels,
            bias=config.conv_bias,
        )
        self.dt_bias = nn.Parameter(torch.zeros(config.heads))
        self.A_log = nn.Parameter(torch.zeros(config.heads))
        self.D = nn.Parameter(torch.ones(config.heads))
        self.norm = RMSNorm(config.d_inner, config.norm_eps, config.groups)
        self.out_proj = nn.Linear(config.d_inner, config.d_model, bias=False)

    def forward(self, hidden: Tensor, lengths: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        """`hidden` is (batch, length, d_model), padded on the right beyond `lengths`."""
        config, length = self.config, hidden.shape[1]
        z, xBC, dt = self.in_proj(hidden.to(self.in_proj.weight.dtype)).split(self.widths, -1)

        xBC, conv_tail = self._convolve(xBC, lengths, memory.conv)
        x, BC = xBC.tensor_split([config.d_inner], -1)
        x = x.unflatten(-1, (config.heads, config.head_dim))
        B, C = BC.unflatten(-1, (2, config.groups, config.d_state)).unbind(2)

        is_token = torch.arange(length, device=lengths.device) < lengths[:, None]
        dt = F.softplus(dt.float() + self.dt_bias).clamp(config.dt_min, config.dt_max)
        dt = dt * is_token[..., None]
        A = -self.A_log.exp()
        y, ssm = (step if length == 1 else scan)(x, dt, A, B, C, memory.ssm)

        y = (y + self.D[:, None] * x).flatten(2)
        y = self.norm(y * F.silu(z.float())).to(self.out_proj.weight.dtype)
        return self.out_proj(y), Recurrent(ssm, conv_tail, A * dt.sum(1))

    def _convolve(self, xBC: Tensor, lengths: Tensor, tail: Tensor) -> tuple[Tensor, Tensor]:
        """The causal convolution and its SiLU, continued from `tail`, and the next tail."""
        taps, length = self.config.d_conv, xBC.shape[1]
        inputs = torch.cat([tail.mT.to(xBC.dtype), xBC], 1)  # (batch, taps - 1 + length, channels)
        out = sum(
            (inputs[:, tap : tap + length] * self.conv1d.weight[:, 0, tap] for tap in range(taps)),
            start=xBC.new_zeros(()) if self.conv1d.bias is None else self.conv1d.bias,
        )
        newest = lengths[:, None] + torch.arange(taps - 1, device=lengths.device)
        tail = inputs.take_along_dim(newest[..., None], 1).mT
        return F.silu(out).to(xBC.dtype), tail.float()


class Block(nn.Module):
    def __init__(self, config: Mamba2Config) -> None:
        super().__init__()
        self.norm = RMSNorm(config.d_model, config.norm_eps)
        self.mixer = Mixer(config)

    def forward(
        self, residual: Tensor, lengths: Tensor, memory: Memory, remember: bool
    ) -> tuple[Tensor, Memory | None]:
        """Without `remember` the new memory is dropped, so a compiled block never computes it."""
        update, memory = self.mixer(self.norm(residual), lengths, memory)
        return residual + update, memory if remember else None


class Backbone(nn.Module):
    def __init__(self, config: Mamba2Config) -> None:
        super().__init__()
        table = torch.empty(config.vocab_size, config.d_model)
        if not table.is_meta:  # drawing there would import torch's compiler, which takes seconds
            table.normal_()
        self.embeddings = nn.Embedding.from_pretrained(table, freeze=False)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm_f = RMSNorm(config.d_model, config.norm_eps)


class Mamba2(nn.Module):
    def __init__(self, config: Mamba2Config) -> None:
        super().__init__()
        self.config = config
        self.backbone = Backbone(config)
        if not config.tied:
            self.lm_head = nn.Linear(config.d_model, config.vocab_size, bias=False)

    @classmethod
    def load(cls, weights: Weights, device: str, dtype: torch.dtype = torch.float32) -> "Mamba2":
        """Only the matrices take `dtype`: decays and norms need float32, and weigh nothing."""
        with torch.device("meta"):
            model = cls(weights.config)
        tensors = {
            name: torch.asarray(weights[name], device=device, copy=True).to(
                dtype if len(shape) == 2 else torch.float32
            )
            for name, shape in weights.config.tensor_shapes().items()
        }
        model.load_state_dict(tensors, assign=True)
        return model

    def zero_memory(self, batch: int) -> Memory:
        device = self.backbone.norm_f.weight.device
        shapes = state_shapes(self.config)
        return Recurrent(*(torch.zeros(s, device=device).expand(batch, *s) for s in shapes))

    def forward(
        self, tokens: Tensor, lengths: Tensor, start: Memory, remember: bool = True
    ) -> tuple[Tensor, Memory]:
        """Read `tokens`, (batch, length), from `start`, whose leading axes are (batch, layers).

        Returns the residual after the last block and the new memory (`start` if not `remember`).
        """
        residual = self.backbone.embeddings(tokens).float()
        memories = []
        for block, *memory in zip(self.backbone.layers, *(t.unbind(1) for t in start), strict=True):
            residual, after = block(residual, lengths, Recurrent(*memory), remember)
            memories.append(after)
        if not remember:
            return residual, start
        return residual, Recurrent(*(torch.stack(t, 1) for t in zip(*memories, strict=True)))

    @property
    def head(self) -> Tensor:
        return self.backbone.embeddings.weight if self.config.tied else self.lm_head.weight

    def logits(self, residual: Tensor, tokens: Tensor | None = None) -> Tensor:
        """Of `tokens`, or of the whole vocabulary."""
        head = self.head if tokens is None else self.head.index_select(0, tokens)
        return F.linear(self.backbone.norm_f(residual).to(head.dtype), head).float()
