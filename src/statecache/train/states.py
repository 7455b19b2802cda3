"""The state that each question starts from, made as `query` makes it, but differentiably."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from statecache.compose.methods import state_weights, tail_weights
from statecache.engine.nn.memory import Keys, Memory
from statecache.engine.nn.model import LanguageModel
from statecache.model.state import Recurrent, weighted
from statecache.settings import Settings
from statecache.train.data.batches import Batch
from statecache.train.recipe import Recipe

Result = TypeVar("Result")


class ChunkStats(NamedTuple):
    """What is small enough to keep of every chunk."""

    log_decay: Tensor  # (chunks, layers, decays)
    norm: Tensor  # (chunks, layers, heads), of the state; or 1, unless states are normalised
    summary: Tensor  # (chunks, d_model)
    language_loss: Tensor  # (chunks,), summed over its scored positions


class ChunkStates:
    """A batch's chunks, encoded all together or, to bound memory, `chunks_at_once` at a time.

    In the second case neither activations nor states are kept. The weights depend on every
    chunk's decay, so each part is encoded once for its stats and once more for its share of the
    sum, and the backward pass repeats both.
    """

    def __init__(
        self,
        model: LanguageModel,
        batch: Batch,
        prefix: list[int],
        recipe: Recipe,
        settings: Settings,
    ) -> None:
        self._model, self._batch, self._settings = model, batch, settings
        self._has_prefix, self._checkpointed = bool(prefix), recipe.chunks_at_once is not None
        self._needs_grad = recipe.trains_encoding and torch.is_grad_enabled()
        count = len(batch.chunk_tokens)
        at_once = recipe.chunks_at_once or count
        self._parts = [slice(first, first + at_once) for first in range(0, count, at_once)]
        self._start = model.zero_memory(1)
        if prefix:
            tokens = batch.chunk_tokens.new_tensor([prefix])
            _, self._start = self._encode(tokens, tokens.new_tensor([len(prefix)]), self._start)

    def stats(self) -> ChunkStats:
        """Not kept here: a tensor that no loss uses would keep its activations alive."""
        return ChunkStats(*self._gather(self._stats_of))

    def compose(self, stats: ChunkStats, pools: Tensor, relevance: Tensor) -> Memory:
        """One state for each column of `pools`, which holds the numbers of chunks."""
        recurrent, attended = self._start
        return Memory(
            recurrent and self._mix(stats, pools, relevance),
            attended and self._join(attended, pools, relevance),
        )

    def _join(self, prefix: Keys, pools: Tensor, relevance: Tensor) -> Keys:
        """The twin of compose.sets.join."""
        own = slice(prefix.bias.shape[1], None)

        def keys_of(part: slice) -> tuple[Tensor, Tensor, Tensor]:
            keys, values, _, bias, _ = cast(Keys, self._encode_part(part)[1].attended)
            return keys[..., own, :], values[..., own, :], bias[:, own]

        def after_prefix(before: Tensor, pooled: Tensor, axis: int) -> Tensor:
            return torch.cat([before.expand(pools.shape[1], *before.shape[1:]), *pooled], axis)

        keys, values, bias = (tensor[pools] for tensor in self._gather(keys_of))
        strength = relevance / relevance.amax(0)
        bias = bias + strength.log()[..., None]
        length = (strength * self._batch.chunk_lengths[pools]).sum(0).round().long()
        return Keys(
            after_prefix(prefix.keys, keys, -2),
            after_prefix(prefix.values, values, -2),
            prefix.head_bias.expand(pools.shape[1], -1, -1, -1),
            after_prefix(prefix.bias, bias, -1),
            prefix.position + length,
        )

    def _mix(self, stats: ChunkStats, pools: Tensor, relevance: Tensor) -> Recurrent[Tensor]:
        method, norms = self._settings.compose, stats.norm[pools]
        scales = norms.mean(0) / norms.clamp(min=1e-30)
        if method == "max":
            states = self._gather(lambda part: self._encode_part(part)[1].states)
            ssm, conv, log_decay = (tensor[pools] for tensor in states)
            ssm = ssm * scales[..., None, None]
            return Recurrent(ssm.amax(0), conv.mean(0), log_decay.sum(0))

        weights = state_weights(method, stats.log_decay[pools], relevance)
        scaled, tails = weights * scales, tail_weights(method, relevance)
        spread = self._spread(scaled, pools), self._spread(tails, pools)
        shares = (self._run(partial(self._share, *spread), part) for part in self._parts)
        ssm, conv = next(shares)
        for more_ssm, more_conv in shares:
            ssm, conv = ssm + more_ssm, conv + more_conv
        if self._has_prefix:  # every chunk's state holds the prefix, which must count once
            ssm = ssm + weighted(self._start.states.ssm.expand_as(ssm), 1 - weights.sum(0))
        return Recurrent(ssm, conv, torch.zeros_like(weights[0]))

    def concatenate(self, pools: Tensor) -> Memory:
        """The baseline: each pool's chunks, read one after another."""

        def read_on(memory: Memory, chunks: Tensor) -> Memory:
            tokens, lengths = self._batch.chunk_tokens[chunks], self._batch.chunk_lengths[chunks]
            return self._encode(tokens, lengths, memory)[1]

        memory = self._start
        for chunks in pools:
            memory = self._run(read_on, memory, chunks)
        return memory

    def _gather(self, function: Callable[[slice], Sequence[Tensor]]) -> list[Tensor]:
        """What `function` gives for each part, concatenated over all the chunks."""
        results = [self._run(function, part) for part in self._parts]
        return [torch.cat(tensors) for tensors in zip(*results, strict=True)]

    def _run(self, function: Callable[..., Result], *arguments: object) -> Result:
        if self._checkpointed and torch.is_grad_enabled():
            return checkpoint(function, *arguments, use_reentrant=False)
        return function(*arguments)

    def _encode(self, tokens: Tensor, lengths: Tensor, start: Memory) -> tuple[Tensor, Memory]:
        with torch.set_grad_enabled(self._needs_grad):
            return self._model(tokens, lengths, start.repeated(len(tokens)))

    def _encode_part(self, part: slice) -> tuple[Tensor, Memory]:
        if not self._checkpointed:
            return self._all_chunks
        tokens, lengths = self._batch.chunk_tokens[part], self._batch.chunk_lengths[part]
        return self._encode(tokens, lengths, self._start)

    @cached_property
    def _all_chunks(self) -> tuple[Tensor, Memory]:
        return self._encode(self._batch.chunk_tokens, self._batch.chunk_lengths, self._start)

    def _stats_of(self, part: slice) -> ChunkStats:
        residual, memory = self._encode_part(part)
        positions = self._batch.language_positions[part]
        logits = self._model.logits(residual.take_along_dim(positions.clamp(0)[..., None], 1))
        targets = self._batch.chunk_tokens[part].gather(1, positions + 1)
        losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        language_loss = (losses.view_as(positions) * (positions >= 0)).sum(1)
        summary = last_residual(residual, self._batch.chunk_lengths[part])
        log_decay = norm = residual.new_ones(len(residual), 1, 1)
        if memory.recurrent:
            log_decay = memory.recurrent.log_decay
        if self._settings.normalise:
            norm = torch.linalg.matrix_norm(memory.states.ssm)
        return ChunkStats(log_decay, norm, summary, language_loss)

    def _spread(self, weights: Tensor, pools: Tensor) -> Tensor:
        """From (pool_size, questions, ...) to (chunks, questions, ...), with zeros between.

        That makes the sum one matrix product, with no copy of a state for each use of it.
        """
        index = pools.reshape(*pools.shape, *[1] * (weights.ndim - 2)).expand_as(weights)
        zeros = weights.new_zeros(len(self._batch.chunk_tokens), *weights.shape[1:])
        return zeros.scatter(0, index, weights)

    def _share(self, weights: Tensor, tails: Tensor, part: slice) -> tuple[Tensor, Tensor]:
        ssm, conv, log_decay = self._encode_part(part)[1].states
        total = torch.einsum("cqld,cldv->qldv", weights[part], ssm.reshape(*log_decay.shape, -1))
        return total.reshape(-1, *ssm.shape[1:]), torch.einsum("cq,clwk->qlwk", tails[part], conv)


def last_residual(residual: Tensor, lengths: Tensor) -> Tensor:
    """The summary of each sequence, (batch, d_model)."""
    return residual.take_along_dim(lengths[:, None, None] - 1, 1)[:, 0]
