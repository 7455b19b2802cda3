"""Packed states kept on the device: sending one there takes far longer than mixing it."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from statecache.codec.calibration import Coded
from statecache.engine.nn.transfer import upload

# A packed state whose parts are tensors, except those that only the host needs.
Resident = Mapping[str, Any]


class ResidentStates:
    """Keeps the most recently used, up to `capacity_bytes`."""

    def __init__(self, device: torch.device, capacity_bytes: int, threads: int) -> None:
        self.device, self._capacity_bytes = device, capacity_bytes
        self._uploaders = ThreadPoolExecutor(threads)  # one core cannot fill the bus
        self._by_key: OrderedDict[str, Resident] = OrderedDict()
        self._bytes = 0

    def get(self, key: str) -> Resident | None:
        return self._by_key.get(key)

    def fetch(self, states: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> list[Resident]:
        """`states` on the device, where some may be already. Those that have a key are kept."""
        are_here = all(map(_is_here, states))
        fetched = list(states if are_here else self._uploaders.map(self._on_device, states))
        for key, state in zip(keys, fetched, strict=False):
            self._bytes += _size(state) - _size(self._by_key.pop(key, {}))
            self._by_key[key] = state
        while self._bytes > self._capacity_bytes:
            self._bytes -= _size(self._by_key.popitem(last=False)[1])
        return fetched

    def release(self) -> bool:
        """Forget them all. Returns whether there were any."""
        had_some, self._by_key, self._bytes = bool(self._by_key), OrderedDict(), 0
        return had_some

    def _on_device(self, state: Mapping[str, Any]) -> Resident:
        if _is_here(state):
            return state
        parts: dict[str, Any] = {
            # A view would keep its file mapped.
            name: part.copy() if name in ("log_decay", "steps") else upload(part, self.device)
            for name, part in state.items()
        }
        return Coded(state.calibration, parts) if isinstance(state, Coded) else parts


def _is_here(state: Mapping[str, Any]) -> bool:
    return any(isinstance(part, Tensor) for part in state.values())


def _size(state: Resident) -> int:
    return sum(part.nbytes for part in state.values())
