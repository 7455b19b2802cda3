"""The torch model behind the engine interface."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from statecache.codec.packing import Packed, pack
from statecache.compose.mixing import Mixture, add_up
from statecache.engine.interface import Reading, Tokens
from statecache.engine.nn.mamba2 import Mamba2, Memory
from statecache.model.state import Floats, Recurrent, State
from statecache.model.weights import Weights

SLICE_TOKENS = 512  # long input is read in slices, which bounds the activations
BATCH_TOKENS = 2048  # counting the padding
BATCH_BYTES = 64 * 2**20


class TorchEngine:
    backend = "reference"

    def __init__(self, weights: Weights, device: str, precision: str, threads: int) -> None:
        torch.set_num_threads(threads)
        dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
        self.model = Mamba2.load(weights, device, dtype)
        self.device = device

    def read(self, batch: Sequence[Tokens], starts: Sequence[State]) -> list[State]:
        return _download(self.advance(batch, self._upload(starts), last=0)[2])

    def encode(self, chunks: Iterable[Tokens], start: State, codec: str) -> Iterator[Reading]:
        for batch in _batched(chunks, max(1, BATCH_BYTES // start.ssm.nbytes)):
            _, summaries, memory = self.advance(batch, self._upload([start] * len(batch)), last=0)
            for state, summary in zip(_download(memory), summaries.cpu().numpy(), strict=True):
                yield Reading(pack(state, codec), summary)

    def stream(self, start: State | Mixture) -> "TorchStream":
        return TorchStream(self, self._upload([add_up(start)]))

    def resident(self, key: str) -> Packed | None:
        return None

    @torch.inference_mode()
    def advance(
        self, batch: Sequence[Tokens], memory: Memory, last: int
    ) -> tuple[Tensor, Tensor, Memory]:
        """The logits at the `last` positions of the padded batch, its summaries, and the memory."""
        tokens = pad_sequence([torch.tensor(row) for row in batch], batch_first=True)
        lengths = torch.tensor([len(row) for row in batch], device=self.device)
        first_wanted = tokens.shape[1] - last
        log_decay, wanted = torch.zeros_like(memory.log_decay), []
        summaries = log_decay.new_zeros(len(batch), self.model.config.d_model)
        for offset in range(0, tokens.shape[1], SLICE_TOKENS):
            piece = tokens[:, offset : offset + SLICE_TOKENS].to(self.device)
            residual, memory = self.model(piece, (lengths - offset).clamp(0, SLICE_TOKENS), memory)
            log_decay += memory.log_decay
            wanted.append(residual[:, max(first_wanted - offset, 0) :].clone())
            ending = (offset < lengths) & (lengths <= offset + SLICE_TOKENS)
            summaries[ending] = residual[ending, lengths[ending] - offset - 1]
        logits = self.model.logits(torch.cat(wanted, 1))
        return logits, summaries, memory._replace(log_decay=log_decay)

    def _upload(self, states: Sequence[State]) -> Memory:
        stacks = (np.stack(arrays) for arrays in zip(*states, strict=True))
        return Recurrent(*(torch.from_numpy(stack).to(self.device) for stack in stacks))


class TorchStream:
    def __init__(self, engine: TorchEngine, memory: Memory) -> None:
        self._engine, self._memory = engine, memory

    def feed(self, tokens: Tokens, last: int = 1) -> Floats:
        logits, self._summary, self._memory = self._engine.advance([tokens], self._memory, last)
        return logits[0].cpu().numpy()

    def summary(self) -> Floats:
        return self._summary[0].cpu().numpy()


def _download(memory: Memory) -> list[State]:
    arrays = (tensor.contiguous().cpu().numpy() for tensor in memory)
    return [Recurrent(*state) for state in zip(*arrays, strict=True)]


def _batched(chunks: Iterable[Tokens], most: int) -> Iterator[list[Tokens]]:
    batch: list[Tokens] = []
    for chunk in chunks:
        batch.append(chunk)
        if len(batch) == most or len(batch) * max(map(len, batch)) >= BATCH_TOKENS:
            yield batch
            batch = []
    if batch:
        yield batch
