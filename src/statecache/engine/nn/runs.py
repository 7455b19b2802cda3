"""Keys and values between runs, as the pipeline has them, and one padded piece on the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from statecache.codec.packing import RUN_PARTS
from statecache.engine.nn.memory import Keys, Memory
from statecache.engine.nn.resident import ResidentStates
from statecache.model.config import Config
from statecache.model.state import KVCache, Packed, require_room, run_shape


def joined(config: Config, batch: Sequence[KVCache], residents: ResidentStates) -> Keys:
    longest, device = max(attended.tokens for attended in batch), residents.device
    require_room(config, longest)
    keys, values = torch.zeros(2, len(batch), *run_shape(config, longest), device=device)
    bias = torch.full((len(batch), longest), -torch.inf, device=device)
    is_by_head = any(run.heads is not None for attended in batch for run in attended.runs)
    head_bias = keys.new_zeros(*keys.shape[:3], longest if is_by_head else 0)
    for row, attended in enumerate(batch):
        end = 0
        for run in attended.runs:
            own, end = slice(end, end + run.tokens), end + run.tokens
            [parts] = residents.fetch([run.parts], keys=())
            heads = slice(None) if run.heads is None else [*run.heads]
            for name, whole in zip(RUN_PARTS, (keys, values), strict=True):
                exact = parts[name] * parts.get(f"{name}_scale", 1)
                whole[row].flatten(0, 1)[heads, own] = exact.flatten(0, 1).float()
            if run.heads is None:
                bias[row, own] = float(run.bias)
            else:
                bias[row, own] = 0
                by_head = head_bias[row].flatten(0, 1)
                by_head[:, own] = -torch.inf
                by_head[heads, own] = torch.tensor(run.bias, dtype=torch.float32, device=device)
    positions = torch.tensor([attended.position for attended in batch], device=device)
    return Keys(keys, values, head_bias, bias, positions)


def added(start: Memory, end: Memory) -> dict[str, Tensor]:
    """What a read has added, to be downloaded for `take`."""
    if not (start.attended and end.attended):
        return {}
    new = slice(start.attended.bias.shape[1], None)
    keys, values, _, bias, _ = end.attended
    return {"keys": keys[..., new, :], "values": values[..., new, :], "is_token": bias[:, new] == 0}


def take(row: dict[str, NDArray[Any]]) -> Packed:
    """Move the parts of its run out of a downloaded row, without their padding."""
    is_token = row.pop("is_token", None)
    return {} if is_token is None else {p: np.compress(is_token, row.pop(p), -2) for p in RUN_PARTS}
