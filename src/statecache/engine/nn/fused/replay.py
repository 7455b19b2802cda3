"""Short reads replayed from CUDA graphs: launching their kernels takes longer than running them."""

import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from statecache.arrays import Tokens
from statecache.engine.nn.engine import TorchStream
from statecache.engine.nn.fused.layer_kernels import Layout
from statecache.engine.nn.fused.model import FusedMamba2
from statecache.engine.nn.memory import Memory
from statecache.engine.nn.transfer import upload

WIDTHS = (1, 32, 64, 128, 256, 512)  # a read is padded to the next of these, each with its graph


class Replayer:
    """A graph works at fixed addresses, so streams take turns to keep their memory here."""

    def __init__(self, model: FusedMamba2, blank: Memory) -> None:
        self._model, self._device = model, blank.states.ssm.device
        self._memory = blank.cloned()
        self._tenant: Callable[[], TorchStream | None] = lambda: None
        # The sequence's two bounds, then its tokens: one copy sends them all.
        self._inputs = torch.zeros(2 + WIDTHS[-1], dtype=torch.int32, device=self._device)
        self._seen_widths: set[int] = set()
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def advance(self, stream: TorchStream, tokens: Tokens, last: int) -> Tensor:
        """Read at most WIDTHS[-1] `tokens`, and return the residuals of the `last` ones."""
        self._move_in(stream)
        inputs = np.array([0, len(tokens), *tokens], np.int32)
        self._inputs[: len(inputs)] = upload(inputs, self._device)
        residual = self._run(next(width for width in WIDTHS if width >= len(tokens)))
        return residual[: len(tokens)][-last:].clone()

    def _move_in(self, stream: TorchStream) -> None:
        if stream.memory is self._memory:
            return
        if (tenant := self._tenant()) and tenant.memory is self._memory:
            tenant.memory = self._memory.cloned()
        self._memory.states.ssm.copy_(stream.memory.states.ssm)
        self._memory.states.conv.copy_(stream.memory.states.conv)
        stream.memory, self._tenant = self._memory, weakref.ref(stream)

    def _run(self, width: int) -> Tensor:
        # A width's first read is launched plainly. That compiles its kernels, which a capture
        # could not, and spares a single question the cost of a graph.
        if width not in self._seen_widths or self._device.type != "cuda":
            self._seen_widths.add(width)
            return self._read(width)
        if width not in self.graphs:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                residual = self._read(width)
            self.graphs[width] = graph, residual
        graph, residual = self.graphs[width]
        graph.replay()
        return residual

    def _read(self, width: int) -> Tensor:
        memory, layout = self._memory.states, Layout(self._inputs[:2], width)
        read = self._model(
            self._inputs[2 : 2 + width], layout, memory, lambda i, ssm: memory.ssm[:, i].copy_(ssm)
        )
        memory.conv.copy_(read.conv)
        return read.residual
