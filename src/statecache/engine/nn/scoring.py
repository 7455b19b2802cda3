"""The likelihood of answers to prompts that hold sets. `choose` and its training share it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from statecache.compose.sets import Arranged
from statecache.engine.nn.memory import Arrangement
from statecache.engine.nn.model import LanguageModel

TOKENS_AT_ONCE = 256  # whose logits are made together


class Scored(NamedTuple):
    """One of each for every target of the first row, then of the second, and so on."""

    logprobs: Tensor
    likeliest: Tensor  # whether no token was likelier


def score(model: LanguageModel, rows: Sequence[Arranged]) -> Scored:
    length = max(len(row.tokens) for row in rows)
    tokens, positions = np.zeros((2, len(rows), length), np.int64)
    visible = np.tile(np.eye(length, dtype=bool), (len(rows), 1, 1))  # padding sees itself
    for at, row in enumerate(rows):
        size = len(row.tokens)
        tokens[at, :size], positions[at, :size] = row.tokens, row.positions
        visible[at, :size, :size] = row.visible

    def put(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(model.device)

    lengths = put(np.full(len(rows), length))
    arrangement = Arrangement(put(positions), put(visible))
    residual, _ = model(put(tokens), lengths, model.zero_memory(len(rows)), False, arrangement)
    sources = put(np.concatenate([at * length + row.sources for at, row in enumerate(rows)]))
    targets = put(np.concatenate([row.targets for row in rows]))
    logprobs, likeliest = [], []
    for some in zip(sources.split(TOKENS_AT_ONCE), targets.split(TOKENS_AT_ONCE), strict=True):
        logits = model.logits(residual.flatten(0, 1)[some[0]])
        logprobs.append(-F.cross_entropy(logits, some[1], reduction="none"))
        likeliest.append(logits.argmax(-1) == some[1])
    return Scored(torch.cat(logprobs), torch.cat(likeliest))
