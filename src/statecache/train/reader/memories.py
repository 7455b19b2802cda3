"""What a corpus's store keeps of each chunk, held in memory as the trainer takes it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from statecache.codec.packing import RUN_PARTS, unpack_part
from statecache.model.state import Packed
from statecache.store.chunks import Chunk
from statecache.store.shards import PREFIX_KEY
from statecache.store.store import Store


class Memories:
    """Heads are numbered through all the layers. Before a conversion, all keep keys and values."""

    def __init__(self, store: Store, chunks: Sequence[Chunk], device: str) -> None:
        keys, self._device = [chunk.state_key for chunk in chunks], device
        with store.transaction():
            stored = {it.key: it.arrays for it in store.shards.map({*keys, PREFIX_KEY})}
        self.prefix = _stacked(stored[PREFIX_KEY]).to(device)  # (2, all heads, tokens, head_dim)
        self._runs = [(_stacked(stored[key]), _stacked(stored[key], "_scale")) for key in keys]
        self._states = [
            (torch.tensor(unpack_part(own, "ssm")[0]), torch.tensor(own["log_decay"][0]))
            for own in map(stored.__getitem__, keys)
            if "ssm" in own
        ]

    def keys_and_values(self, chunk: int) -> Tensor:
        """(2, kv heads, tokens, head_dim)"""
        ints, scales = (part.to(self._device) for part in self._runs[chunk])
        return ints * scales

    def state(self, chunk: int) -> tuple[Tensor, ...]:
        """With the log of its decay."""
        return tuple(part.to(self._device) for part in self._states[chunk])


def _stacked(packed: Packed, suffix: str = "") -> Tensor:
    return torch.from_numpy(np.stack([packed[part + suffix] for part in RUN_PARTS])).flatten(1, 2)
