"""What each question of a batch is read from: its chunks' keys and values, and their state."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from statecache.compose.head_states import MASKED, chunk_state
from statecache.compose.methods import state_weights
from statecache.compose.pointer import Regions
from statecache.compose.sets import joined_length
from statecache.decode.sentences import regions_of
from statecache.engine.chunk_encoder import ChunkEncoder
from statecache.settings import Settings
from statecache.train.reader.corpus import stacked
from statecache.train.reader.dataset import Example
from statecache.train.reader.model import TrainableReader
from statecache.train.reader.network import Heads, Pools, round_up

ROUND_KEYS, ROUND_REGIONS = 64, 8


class _Memory(NamedTuple):
    """Of one question's chunks."""

    segments: list[Tensor]  # (2, kv heads, tokens, head_dim)
    state: Tensor  # (state heads, head_dim + 1, d_state), or empty
    length: int  # in positions


class PoolBuilder:
    def __init__(self, model: TrainableReader, prefix: Tensor, settings: Settings) -> None:
        """`prefix` has its keys and values, (2, heads, tokens, head_dim)."""
        self.prefix, self.prefix_tokens = prefix.to(model.network.dtype), prefix.shape[2]
        self._model, self._method = model, settings.compose
        self._encoder = ChunkEncoder(model.base, replace(settings, threads=1))  # workers fork
        self._tensor = model.network.tensor

    def __call__(self, examples: Sequence[Example], heads: Heads) -> tuple[Pools, Regions]:
        prefix = self.prefix[:, [*heads.kv]]
        layouts = [regions_of(it.sentences, [*it.relevance], self.prefix_tokens) for it in examples]
        remember = self._concatenated if self._method == "concat" else self._composed
        memories = [remember(example, heads) for example in examples]

        tokens = round_up(max(len(owners) for _, owners in layouts), ROUND_KEYS)
        count = round_up(max(len(regions.chunk) for regions, _ in layouts), ROUND_REGIONS)
        joined = prefix.new_empty(2, len(heads.kv), len(examples), tokens, prefix.shape[-1])
        bias = np.full((len(examples), tokens), MASKED, np.float32)
        membership = prefix.new_zeros(len(examples), tokens, count)
        for row, (memory, (regions, owners)) in enumerate(zip(memories, layouts, strict=True)):
            end = 0
            for part in (prefix, *memory.segments):
                joined[:, :, row, end : (end := end + part.shape[2])] = part
            joined[:, :, row, end:] = 0
            bias[row, :end] = regions.log_relevance[owners]
            membership[row, np.arange(end), owners] = 1

        by_field = zip(*(regions for regions, _ in layouts), strict=True)
        padded = (
            np.stack([np.pad(part, (0, count - len(part)), constant_values=pad) for part in parts])
            for parts, pad in zip(by_field, (-2, 0, 1, 0), strict=True)
        )
        states = torch.stack([memory.state for memory in memories])
        positions = self._tensor([self.prefix_tokens + memory.length for memory in memories])
        keys, values = joined
        pools = Pools(keys, values, self._tensor(bias), membership, states, positions)
        return pools, Regions(*map(self._tensor, padded))

    def _composed(self, example: Example, heads: Heads) -> _Memory:
        stored, model = example.corpus.stored, self._model
        segments = [*map(stored.keys_and_values, example.chunks)]
        length = joined_length([part.shape[2] for part in segments], example.relevance)
        if not heads.state:
            return _Memory(segments, self._tensor([]), length)
        if model.trains_memory:  # the store is the base's, and has all the heads
            own = [chunk_state(model.memory, *part[:, [*heads.state]]) for part in segments]
            segments = [part[:, [*heads.kv]] for part in segments]
        else:
            own = [*map(stored.state, example.chunks)]
        states, log_decays = (torch.stack(part).float() for part in zip(*own, strict=True))
        relevance = self._tensor(example.relevance).float()
        weights = state_weights(self._method, log_decays[:, None], relevance)
        return _Memory(segments, (weights[:, 0, :, None, None] * states).sum(0), length)

    def _concatenated(self, example: Example, heads: Heads) -> _Memory:
        """The baseline: the frozen base reads the chunks as one text, anew for each question."""
        tokens = [*chain(*(each.tokens for each in example.sentences))]
        [(recurrent, attended)] = self._encoder.engine.read([tokens], [self._encoder.read_prefix()])
        segment = stacked(attended.runs[-1].parts).to(self.prefix.device)
        return _Memory([segment], self._tensor(recurrent.ssm[0] if recurrent else []), len(tokens))
