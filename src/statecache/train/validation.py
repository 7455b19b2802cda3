"""Scores on the held-out tails of the sources, with pools as `query` would make them."""

from collections.abc import Sequence

import msgspec
import torch
from msgspec.structs import replace

from statecache.model.folder import Model
from statecache.settings import Settings
from statecache.train.batches import Batch, Batches
from statecache.train.objective import Objective
from statecache.train.recipe import Recipe
from statecache.train.sources import LoadedSource

BATCHES = 16


class Validation(msgspec.Struct):
    """Over the labelled questions, or over the made ones if there are no others."""

    step: int
    loss: float  # for each token of an answer
    exact: float  # the share of answers whose every token was the likeliest


def validation_batches(
    recipe: Recipe, model: Model, settings: Settings, held_out: Sequence[LoadedSource]
) -> list[Batch]:
    sources = [
        LoadedSource(replace(source.recipe, weight=1.0, restyle=0.0, disguise=0.0), source.records)
        for source in held_out
        if source.records
    ]
    if not sources:
        return []
    plain = replace(
        recipe.batches,
        pool_sizes=(min(settings.k, recipe.largest_pool),),
        gammas=(),
        unanswerable=0.0,
        conflicting=0,
        perturbed=0,
        reword=0.0,
        casual=0.0,
    )
    plan = replace(recipe, sources=[s.recipe for s in sources], batches=plain, phases=[], seed=0)
    batches = Batches(plan, model, settings, sources)
    return [batches[number] for number in range(BATCHES)]


def validate(objective: Objective, batches: Sequence[Batch], step: int) -> Validation:
    any_labelled = any(batch.labelled.any() for batch in batches)
    losses, exact = [], []
    for batch in batches:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            result = objective(batch)
        counted = batch.labelled if any_labelled else torch.ones_like(batch.labelled)
        owners = batch.answer_positions // batch.question_tokens.shape[1]
        scored = batch.answer_weights > 0
        mistakes = torch.bincount(owners[scored & ~result.right.cpu()], minlength=len(counted))
        losses.append(result.by_token.cpu()[scored & counted[owners]])
        exact.append(mistakes[counted] == 0)
    return Validation(step, torch.cat(losses).mean().item(), torch.cat(exact).float().mean().item())
