"""The loss: an answer, read from the state that `query` would read it from.

With BPTC it reaches back through the composition into the reading of every chunk, and with BP2C
it stops at the composed state (PICASO, arXiv 2502.17605).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from statecache.compose.methods import method_named
from statecache.compose.mixing import check_method
from statecache.compose.relevance import from_logits
from statecache.engine.nn.memory import Memory
from statecache.engine.nn.model import LanguageModel
from statecache.errors import UsageError
from statecache.model.config import Config
from statecache.model.state import require_room
from statecache.settings import TEXT_METHODS, Settings
from statecache.train.batches import Batch
from statecache.train.ragged import Ragged
from statecache.train.reading import Reading, last_residual
from statecache.train.recipe import Recipe
from statecache.train.unmixed import unmixed_scores
from statecache.train.weighers import Weighers


class Losses(NamedTuple):
    total: Tensor
    answer: Tensor
    by_token: Tensor  # one for each of the batch's answer_positions
    right: Tensor  # likewise: whether the wanted token was the likeliest


@dataclass(frozen=True)
class Objective:
    model: LanguageModel
    weighers: Weighers
    recipe: Recipe
    settings: Settings
    prefix: list[int]

    @property
    def device(self) -> torch.device:
        return self.model.device

    def __call__(self, batch: Batch) -> Losses:
        batch = batch.to(self.device)
        choices, span_share = batch.choices, self.recipe.span_loss
        with autocast(self.model):
            residual, side_loss = self._read(batch)
            logits = self.model.logits(residual, choices.candidates if choices else None)
        targets = batch.question_tokens.flatten()[batch.answer_positions + 1]
        shares = batch.answer_weights / batch.answer_weights.sum()
        if choices:
            targets = torch.searchsorted(choices.candidates, targets).clamp(max=logits.shape[1] - 1)
            free = F.cross_entropy(logits, targets, reduction="none") @ shares
            side_loss = side_loss + (1 - span_share) * free
            if ridge := self.settings.unmix:
                logits = unmixed_scores(self.model, residual, choices, ridge)
            logits = logits + choices.offsets
        by_token = F.cross_entropy(logits, targets, reduction="none")
        answer = by_token @ shares
        total = (span_share or 1) * answer + side_loss
        return Losses(total, answer, by_token, logits.argmax(-1) == targets)

    def suits_ragged(self, batch: Batch) -> bool:
        """Whether the answers' loss is the only one, and the composition a known weighted sum."""
        recipe, settings = self.recipe, self.settings
        return (
            self.device.type == "cpu"
            and self.model.head.dtype == torch.float32
            and self.model.config.is_plain_mamba2
            and recipe.objective == "bptc"
            and not (self.prefix or recipe.chunks_at_once or recipe.language_loss)
            and not (settings.normalise or settings.compose == "max")
            and settings.weighting in ("uniform", "retriever")
            and recipe.learns_to_read
            and not self._supervises_weighers(batch)
        )

    @cached_property
    def _ragged(self) -> Ragged:
        return Ragged(self.model, self.settings.compose, self.recipe.compile)

    def _read(self, batch: Batch) -> tuple[Tensor, Tensor | float]:
        """The last residual at each answer position, and the losses that arise on the way."""
        if self.suits_ragged(batch):
            return self._ragged(batch), 0.0
        start, side_loss = self._context(batch)
        residual = self._read_questions(batch, start).flatten(0, 1)
        return residual.index_select(0, batch.answer_positions), side_loss

    def _supervises_weighers(self, batch: Batch) -> bool:
        weighers = self.recipe.weighers
        return bool(weighers.gold_loss) and len(batch.pools) >= weighers.least_pool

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
        supervised = self._supervises_weighers(batch)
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


def autocast(model: LanguageModel) -> torch.autocast:
    """bf16 products on a GPU, and for bf16 weights anywhere."""
    halved = model.device.type == "cuda" or model.head.dtype == torch.bfloat16
    # Neither checkpointing nor a CUDA graph can use cached casts.
    return torch.autocast(model.device.type, torch.bfloat16, halved, cache_enabled=False)


def check_objective(recipe: Recipe, settings: Settings, config: Config) -> None:
    """Refuse settings that leave the objective, or a weigher, with nothing to learn from."""
    if settings.unmix and not recipe.span_loss and recipe.tune != "weighers":
        raise UsageError("a model with settings.unmix is tuned as it decodes: set span_loss = 0.97")
    tokens = recipe.largest_pool * settings.chunk_tokens + recipe.batches.question_tokens
    require_room(config, tokens, "lower batches.pool_sizes or settings.chunk_tokens")
    if recipe.objective == "concat":
        return
    check_method(config, settings)
    method, weighting, weighers = settings.compose, settings.weighting, recipe.weighers
    if method_named(method).needs_host and method != "max":  # which alone has a twin in torch
        raise UsageError(f'settings.compose = "{method}" is only a control: train with another')
    if method in TEXT_METHODS:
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
