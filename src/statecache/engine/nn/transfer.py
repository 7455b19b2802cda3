"""Copies between numpy and the device. On a GPU they go through pinned memory and do not block."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Tensors = Mapping[str, Tensor]


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Always a copy: `array` may be a read-only view of a file."""
    dtype = getattr(torch, array.dtype.name)
    staged = torch.empty(array.shape, dtype=dtype, pin_memory=device.type == "cuda")
    np.copyto(staged.numpy(), array)
    return staged.to(device, non_blocking=True)


class Download:
    """Copies each row of a batch to the host, beside whatever the GPU is given to do next."""

    def __init__(self, batch: Tensors, stream: torch.cuda.Stream | None) -> None:
        """`stream` does the copying, and is None on a CPU."""
        self._source = batch  # or its memory could be reused while it is being read
        if stream:
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # A buffer for each row, so that keeping one does not keep the whole batch pinned.
            self._rows = [
                {name: t.to("cpu", non_blocking=True) for name, t in zip(batch, row, strict=True)}
                for row in zip(*batch.values(), strict=True)
            ]
        self._done = stream and stream.record_event()

    def rows(self) -> Iterator[dict[str, NDArray[Any]]]:
        """Waits for the copies, and lets go of each row as it hands it over."""
        if self._done:
            self._done.synchronize()
        self._source = {}
        while self._rows:
            yield {name: t.contiguous().numpy() for name, t in self._rows.pop(0).items()}
