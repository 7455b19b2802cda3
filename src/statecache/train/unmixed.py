"""Unmixing (compose/unmixing.py) as it is written, for a batch and with gradients."""

import torch
from torch import Tensor

from statecache.compose.unmixing import scales, spreads
from statecache.engine.nn.model import LanguageModel
from statecache.train.spans import SpanChoices


def unmixed_scores(
    model: LanguageModel, residual: Tensor, choices: SpanChoices, ridge: float
) -> Tensor:
    """(answer_positions, candidates); 0 for a token that the question's pool does not hold."""
    held, places = choices.held.unique(return_inverse=True)
    # No gradient: moving an embedding towards the residual is what unmixing undoes.
    embeddings = model.head.detach()[choices.candidates[held]].float()
    gram = (embeddings @ embeddings.T / embeddings.shape[1])[places[:, :, None], places[:, None]]
    spread = spreads(choices.masses)
    both = spread[:, :, None] * spread[:, None]
    system = both * gram + ridge * torch.eye(places.shape[1], device=gram.device)
    # By Cholesky: torch.linalg.inv can hang on a batch, once the count of threads has been set.
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(system))
    matrices = inverse * both * scales(choices.masses)[:, None]

    question, step = choices.steps
    logits = model.backbone.norm_f(residual) @ embeddings.T
    by_question = logits.new_zeros(len(places), int(step.max()) + 1, places.shape[1])
    by_question[question, step] = logits[: len(step)].gather(1, places[question])
    scores = (by_question @ matrices)[question, step]
    return torch.zeros_like(choices.offsets).scatter_add(1, choices.held[question], scores)
