"""A forward pass with no padding and no states: the fast twin of states.py, for CPUs.

A state is a sum over its chunk's tokens, so a question can attend to those tokens instead. For
short chunks that is less arithmetic, and far less memory, than a state for every question.

The tokens of all chunks, then of all questions, lie along one axis.
"""

from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from statecache.compose.methods import state_weights, tail_weights
from statecache.engine.nn.mamba2 import LOG_DECAY_FLOOR, Mamba2
from statecache.engine.nn.model import Block, LanguageModel
from statecache.train.data.batches import Batch

QUESTIONS_PER_TILE = 5  # they attend to themselves in one masked product

_compiled = cache(torch.compile)


class _Layout:
    """Where everything lies on the axis of tokens. It is the same for every layer."""

    def __init__(self, batch: Batch, method: str, taps: int) -> None:
        self.chunks = chunks = len(batch.chunk_lengths)
        lengths = torch.cat([batch.chunk_lengths, batch.question_lengths])
        self.ends = lengths.cumsum(0)
        self.starts = self.ends - lengths
        self.sequence = torch.repeat_interleave(lengths)  # of each token
        position = torch.arange(len(self.sequence)) - self.starts[self.sequence]
        self.chunk_lengths: list[int] = batch.chunk_lengths.tolist()
        self.in_chunks = sum(self.chunk_lengths)

        padded = torch.cat([batch.chunk_tokens.flatten(), batch.question_tokens.flatten()])
        widths = [batch.chunk_tokens.shape[1]] * chunks
        widths += [batch.question_tokens.shape[1]] * len(batch.question_tokens)
        self.tokens = padded[torch.tensor([0, *accumulate(widths)])[self.sequence] + position]

        firsts = self.starts.tolist()
        cuts = [*firsts[:chunks], *firsts[chunks::QUESTIONS_PER_TILE], len(position)]
        self.tiles = [end - start for start, end in pairwise(cuts)]
        self.masks = [(it[:, None] == it).tril().float() for it in self.sequence.split(self.tiles)]

        # The convolution: which taps stay within a token's sequence, and the tails for the rest.
        self.in_reach = (position[:, None] >= torch.arange(taps - 1, -1, -1)).float()
        reach = torch.arange(taps - 1)
        self.tail_rows = (self.ends[:chunks, None] - len(reach) + reach).clamp(min=0)
        self.has_tail = batch.chunk_lengths[:, None] >= len(reach) - reach
        self.tail_shares = torch.zeros(chunks, len(batch.question_tokens)).scatter(
            0, batch.pools, tail_weights(method, batch.relevance)
        )
        self.opening_rows = (self.starts[chunks:, None] + reach).clamp(max=len(position) - 1)
        self.has_opening = reach < batch.question_lengths[:, None]

        # A read is one question token attending to one chunk. Reads are sorted by chunk.
        question = self.sequence[self.in_chunks :] - chunks
        read, order = batch.pools[:, question].flatten().sort(stable=True)
        self.readers = self.in_chunks + order % len(question)
        self.pool_places = order // len(question), question[order % len(question)]
        self.reads: list[int] = read.bincount(minlength=chunks).tolist()


class _Projected(NamedTuple):
    z: Tensor  # (tokens, d_inner)
    x: Tensor  # (tokens, heads, head_dim)
    inputs: Tensor  # x times dt
    B: Tensor  # (tokens, groups, d_state)
    C: Tensor
    log_decays: Tensor  # (tokens, heads)


def ragged_forward(model: LanguageModel, batch: Batch, method: str, compiled: bool) -> Tensor:
    """The last residual at each of the batch's answer_positions."""
    project = _compiled(_project) if compiled else _project
    finish = _compiled(_finish) if compiled else _finish
    layout = _Layout(batch, method, model.config.mamba2.d_conv)
    residual = model.backbone.embeddings(layout.tokens).float()
    tails = layout.tail_rows, layout.has_tail, layout.tail_shares
    openings = layout.opening_rows, layout.has_opening
    for block in cast(list[Block], model.backbone.layers):
        _mark_dynamic(residual, layout.in_reach)
        projected = project(block, residual, layout.in_reach, *tails, *openings)
        y = _scan(projected, layout, batch, method)
        _mark_dynamic(y, projected.x, projected.z)
        residual = finish(block, residual, y, projected.x, projected.z)
    width = batch.question_tokens.shape[1]
    starts = layout.starts[layout.chunks + batch.answer_positions // width]
    return residual.index_select(0, starts + batch.answer_positions % width)


def _scan(projected: _Projected, layout: _Layout, batch: Batch, method: str) -> Tensor:
    """The scan's y: from a token's own sequence, and for a question from its pool too."""
    _, _, inputs, B, C, log_decays = projected
    tiles = (tensor.split(layout.tiles) for tensor in (inputs, log_decays, B, C))
    y = torch.cat([_attend(*tile) for tile in zip(*tiles, layout.masks, strict=True)])

    # In float64, as the differences of a running sum over the whole batch are wanted.
    running = F.pad(log_decays.double().cumsum(0), (0, 0, 1, 0))
    before, after = running[layout.starts], running[layout.ends]
    since_start = (running[1:] - before[layout.sequence]).float()
    until_end = (after[layout.sequence] - running[1:]).float()
    chunk_decays = (after - before).float()[batch.pools][:, :, None]
    weights = state_weights(method, chunk_decays, batch.relevance)[:, :, 0]

    count = layout.in_chunks
    surviving = inputs[:count] * until_end[:count, :, None].exp()
    chunks = zip(
        C.index_select(0, layout.readers).split(layout.reads),
        B[:count].split(layout.chunk_lengths),
        surviving.split(layout.chunk_lengths),
        strict=True,
    )
    recalled = torch.cat([_read_state(*chunk) for chunk in chunks])
    shares = weights[layout.pool_places] * since_start[layout.readers].exp()
    return y.index_add_(0, layout.readers, recalled * shares[..., None])


def _project(
    block: Block,
    residual: Tensor,
    in_reach: Tensor,
    tail_rows: Tensor,
    has_tail: Tensor,
    tail_shares: Tensor,
    opening_rows: Tensor,
    has_opening: Tensor,
) -> _Projected:
    mixer = cast(Mamba2, block.mixer)
    sizes, kernel = mixer.layer, mixer.conv1d.weight[:, 0].T.contiguous()  # (taps, channels)
    taps, count = sizes.d_conv, len(residual)
    z, xBC, dt = mixer.in_proj(block.norm(residual)).split(mixer.widths, -1)

    shifted = F.pad(xBC, (0, 0, taps - 1, 0))
    mixed = sum(
        (shifted[tap : tap + count] * in_reach[:, tap, None] * kernel[tap] for tap in range(taps)),
        start=xBC.new_zeros(()) if mixer.conv1d.bias is None else mixer.conv1d.bias,
    )
    tails = torch.einsum("cq,ctw->qtw", tail_shares, xBC[tail_rows] * has_tail[..., None])
    tails = F.pad(tails, (0, 0, 0, taps - 1))
    carried = torch.stack([tails[:, tap : tap + taps - 1] * kernel[tap] for tap in range(taps)])
    carried = carried.sum(0) * has_opening[..., None]
    mixed = mixed.index_add(0, opening_rows.flatten(), carried.flatten(0, 1))

    x, BC = F.silu(mixed).tensor_split([sizes.d_inner], -1)
    x = x.unflatten(-1, (sizes.heads, sizes.head_dim))
    B, C = BC.unflatten(-1, (2, sizes.groups, sizes.d_state)).unbind(1)
    dt = F.softplus(dt + mixer.dt_bias).clamp(sizes.dt_min, sizes.dt_max)
    log_decays = (-mixer.A_log.exp() * dt).clamp(min=LOG_DECAY_FLOOR)
    z, x, B, C = (tensor.contiguous() for tensor in (z, x, B, C))
    return _Projected(z, x, x * dt[..., None], B, C, log_decays)


def _finish(block: Block, residual: Tensor, y: Tensor, x: Tensor, z: Tensor) -> Tensor:
    mixer = cast(Mamba2, block.mixer)
    gated = (y + mixer.D[:, None] * x).flatten(1) * F.silu(z)
    update: Tensor = mixer.out_proj(mixer.norm(gated))
    return residual + update


def _attend(inputs: Tensor, log_decays: Tensor, B: Tensor, C: Tensor, mask: Tensor) -> Tensor:
    running = log_decays.T.cumsum(1)
    # Masked by products: the exponential of minus infinity takes a slow path.
    decays = ((running[:, :, None] - running[:, None]) * mask).exp()  # (heads, query, key)
    match = C.transpose(0, 1) @ B.permute(1, 2, 0) * mask  # (groups, query, key)
    attention = (decays.unflatten(0, (len(match), -1)) * match[:, None]).flatten(0, 1)
    return (attention @ inputs.transpose(0, 1)).transpose(0, 1)


def _read_state(C: Tensor, B: Tensor, surviving: Tensor) -> Tensor:
    """What the state that a chunk's tokens leave would give for each row of C."""
    match = C.transpose(0, 1) @ B.permute(1, 2, 0)
    by_group = surviving.view(len(B), len(match), -1).transpose(0, 1)
    return (match @ by_group).transpose(0, 1).reshape(len(C), *surviving.shape[1:])


def _mark_dynamic(*tensors: Tensor) -> None:
    """So that one compilation serves every batch."""
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
