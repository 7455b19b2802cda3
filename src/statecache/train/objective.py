"""The loss: an answer, read from the state that `query` would read it from.

With BPTC it reaches back through the composition into the reading of every chunk, and with BP2C
it stops at the composed state (PICASO, arXiv 2502.17605).
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from statecache.compose.relevance import from_logits
from statecache.config import Settings
from statecache.engine.nn.mamba2 import Mamba2, Memory
from statecache.errors import UsageError
from statecache.train.batches import Batch
from statecache.train.composition import Reading, last_residual
from statecache.train.recipe import Recipe
from statecache.train.weighers import Weighers


class Losses(NamedTuple):
    total: Tensor
    answer: Tensor
    by_token: Tensor  # one for each of the batch's answer_positions
    right: Tensor  # likewise: whether the wanted token was the likeliest


@dataclass(frozen=True)
class Objective:
    model: Mamba2
    weighers: Weighers
    recipe: Recipe
    settings: Settings
    prefix: list[int]

    @property
    def device(self) -> torch.device:
        return self.model.backbone.norm_f.weight.device

    def __call__(self, batch: Batch) -> Losses:
        batch = Batch(*(tensor.to(self.device, non_blocking=True) for tensor in batch))
        with autocast(self.device):
            start, side_loss = self._context(batch)
            residual = self._read_questions(batch, start).flatten(0, 1)
            logits = self.model.logits(residual.index_select(0, batch.answer_positions))
        targets = batch.question_tokens.flatten()[batch.answer_positions + 1]
        by_token = F.cross_entropy(logits, targets, reduction="none")
        answer = (by_token * batch.answer_weights).sum() / batch.answer_weights.sum()
        return Losses(answer + side_loss, answer, by_token, logits.argmax(-1) == targets)

    def _context(self, batch: Batch) -> tuple[Memory, Tensor | float]:
        """Each question's state, and the losses that arise on the way to it."""
        recipe, weighting = self.recipe, self.settings.weighting
        reading = Reading(self.model, batch, self.prefix, recipe, self.settings)
        if recipe.objective == "concat":
            return reading.concatenate(batch.pools), 0.0

        notes = reading.take_notes()
        loss: Tensor | float = 0.0
        if recipe.language_loss:
            scored = (batch.language_positions >= 0).sum().clamp(1)
            loss = recipe.language_loss * notes.language_loss.sum() / scored

        pools, relevance = batch.pools, batch.relevance
        supervised = recipe.weighers.gold_loss and len(pools) >= recipe.weighers.least_pool
        for kind in recipe.weighers.kinds:
            if not supervised and kind != weighting:
                continue
            question = self._question_summaries(batch) if kind == "router" else None
            logits = self.weighers(notes.summary[batch.pools], question)
            if supervised:
                loss = loss + recipe.weighers.gold_loss * _gold_loss(logits, batch.gold)
            if kind == weighting:
                relevance, order = from_logits(logits).sort(dim=0, stable=True)
                pools = pools.gather(0, order)
        return reading.compose(notes, pools, relevance), loss

    def _question_summaries(self, batch: Batch) -> Tensor:
        zero = self.model.zero_memory(len(batch.question_tokens))
        return last_residual(self._read_questions(batch, zero), batch.prompt_lengths)

    def _read_questions(self, batch: Batch, start: Memory) -> Tensor:
        # No state is kept after an answer, so the padding behind it can be read like any token.
        lengths = torch.full_like(batch.prompt_lengths, batch.question_tokens.shape[1])
        return self.model(batch.question_tokens, lengths, start, remember=False)[0]


def autocast(device: torch.device) -> torch.autocast:
    """bf16 products on a GPU. Neither checkpointing nor a CUDA graph can use cached casts."""
    return torch.autocast("cuda", torch.bfloat16, device.type == "cuda", cache_enabled=False)


def check_objective(recipe: Recipe, settings: Settings) -> None:
    """Refuse settings that leave the objective, or a weigher, with nothing to learn from."""
    if recipe.objective == "concat":
        return
    method, weighting, weighers = settings.compose, settings.weighting, recipe.weighers
    if method in ("concat", "piconcat-r", "none"):
        raise UsageError(f'settings.compose = "{method}" has no states: use objective = "concat"')
    if weighting not in ("uniform", "retriever", *weighers.kinds):
        raise UsageError(f'settings.weighting = "{weighting}" must be among weighers.kinds: add it')
    for kind in weighers.kinds:
        weighs = kind == weighting and method != "max"
        if not weighs and not (weighers.gold_loss and weighers.least_pool <= recipe.largest_pool):
            raise UsageError(
                f"the {kind} weigher would learn nothing: make it settings.weighting, "
                "or set weighers.gold_loss and use pools of weighers.least_pool chunks"
            )


def _gold_loss(logits: Tensor, gold: Tensor) -> Tensor:
    """The cross-entropy of relevance against the gold chunks, over the pools that have any."""
    wanted = gold / gold.sum(0).clamp(1)
    return -(wanted * logits.log_softmax(0)).sum() / gold.any(0).sum().clamp(1)
