"""BPTC, backpropagation through composition (PICASO, arXiv 2502.17605).

The answer is read from the composed state, exactly as `query` would read it, and its loss reaches
back through the composition into the reading of every chunk.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from statecache.compose.weights import state_weights, tail_weights
from statecache.engine.nn.mamba2 import Mamba2, Memory
from statecache.model.state import Recurrent
from statecache.train.batches import Batch


class Losses(NamedTuple):
    answer: Tensor
    language: Tensor
    exact: Tensor  # (questions,): whether every token of the answer was the likeliest


def bptc(model: Mamba2, batch: Batch, prefix: list[int], method: str) -> Losses:
    start = _after_prefix(model, prefix)
    starts = Recurrent(*(t.expand(len(batch.chunk_tokens), *t.shape[1:]) for t in start))
    read, chunks = model(batch.chunk_tokens, batch.chunk_lengths, starts)
    composed = compose_pools(
        method, chunks, batch.pools, batch.relevance, start if prefix else None
    )

    questions, width = batch.question_tokens.shape
    # No state is kept after an answer, so the padding behind it can be read like any token.
    lengths = batch.pools.new_full((questions,), width)
    answered, _ = model(batch.question_tokens, lengths, composed, remember=False)

    answer, right = _next_token_losses(
        model, answered, batch.question_tokens, batch.answer_positions
    )
    language, _ = _next_token_losses(model, read, batch.chunk_tokens, batch.language_positions)
    mistakes = lengths.new_zeros(questions)
    mistakes.index_add_(0, batch.answer_positions // width, (~right).long())
    return Losses(
        (answer * batch.answer_weights).sum() / batch.answer_weights.sum(),
        language.sum() / max(1, len(language)),
        mistakes == 0,
    )


def compose_pools(
    method: str, chunks: Memory, pools: Tensor, relevance: Tensor, prefix: Memory | None
) -> Memory:
    """One state for each column of `pools`, which holds indices into `chunks`.

    Spreading the weights over all chunks makes the sum one matrix product, and spares copying a
    state for every question that uses it.
    """

    def spread(values: Tensor) -> Tensor:
        index = pools.reshape(*pools.shape, *[1] * (values.ndim - 2)).expand_as(values)
        return values.new_zeros(len(chunks.ssm), *values.shape[1:]).scatter(0, index, values)

    weights = state_weights(method, chunks.log_decay[pools], relevance)
    ssm = torch.einsum("cqlh,clhpn->qlhpn", spread(weights), chunks.ssm)
    if prefix is not None:
        ssm = ssm + (1 - weights.sum(0))[..., None, None] * prefix.ssm
    conv = torch.einsum("cq,clwk->qlwk", spread(tail_weights(method, relevance)), chunks.conv)
    return Recurrent(ssm, conv, torch.zeros_like(weights[0]))


def _after_prefix(model: Mamba2, prefix: list[int]) -> Memory:
    memory = model.zero_memory(1)
    if prefix:
        tokens = torch.tensor([prefix], device=memory.ssm.device)
        _, memory = model(tokens, tokens.new_tensor([len(prefix)]), memory)
    return memory


def _next_token_losses(
    model: Mamba2, residual: Tensor, tokens: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    logits = model.logits(residual.flatten(0, 1).index_select(0, positions))
    targets = tokens.flatten()[positions + 1]
    return F.cross_entropy(logits, targets, reduction="none"), logits.argmax(-1) == targets
