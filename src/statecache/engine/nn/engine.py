"""The torch model behind the engine interface."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from statecache.engine.interface import Tokens
from statecache.engine.nn.mamba2 import Mamba2, Memory
from statecache.model.state import Floats, Recurrent, State
from statecache.model.weights import Weights

SLICE_TOKENS = 512  # long input is read in slices, which bounds the activations


class TorchEngine:
    backend = "reference"

    def __init__(self, weights: Weights, device: str, precision: str, threads: int) -> None:
        torch.set_num_threads(threads)
        dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
        self.model = Mamba2.load(weights, device, dtype)
        self.device = device

    def read(self, batch: Sequence[Tokens], starts: Sequence[State]) -> list[State]:
        _, memory = self.advance(batch, self._upload(starts), last=0)
        arrays = (tensor.contiguous().cpu().numpy() for tensor in memory)
        return [Recurrent(*state) for state in zip(*arrays, strict=True)]

    def stream(self, start: State) -> "TorchStream":
        return TorchStream(self, self._upload([start]))

    @torch.inference_mode()
    def advance(self, batch: Sequence[Tokens], memory: Memory, last: int) -> tuple[Tensor, Memory]:
        """The logits at the `last` positions of the padded batch, and the memory after it."""
        tokens = pad_sequence([torch.tensor(row) for row in batch], batch_first=True)
        lengths = torch.tensor([len(row) for row in batch], device=self.device)
        first_wanted = tokens.shape[1] - last
        log_decay, wanted = torch.zeros_like(memory.log_decay), []
        for offset in range(0, tokens.shape[1], SLICE_TOKENS):
            piece = tokens[:, offset : offset + SLICE_TOKENS].to(self.device)
            residual, memory = self.model(piece, (lengths - offset).clamp(0, SLICE_TOKENS), memory)
            log_decay += memory.log_decay
            wanted.append(residual[:, max(first_wanted - offset, 0) :].clone())
        return self.model.logits(torch.cat(wanted, 1)), memory._replace(log_decay=log_decay)

    def _upload(self, states: Sequence[State]) -> Memory:
        stacks = (np.stack(arrays) for arrays in zip(*states, strict=True))
        return Recurrent(*(torch.from_numpy(stack).to(self.device) for stack in stacks))


class TorchStream:
    def __init__(self, engine: TorchEngine, memory: Memory) -> None:
        self._engine, self._memory = engine, memory

    def feed(self, tokens: Tokens, last: int = 1) -> Floats:
        logits, self._memory = self._engine.advance([tokens], self._memory, last)
        return logits[0].cpu().numpy()
