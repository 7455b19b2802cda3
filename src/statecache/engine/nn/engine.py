"""The torch model behind the engine interface."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import chain, pairwise

import numpy as np
import torch
from torch import Tensor

from statecache.codec.calibration import Coded
from statecache.codec.packing import NOT_FINITE, Codec, Packed, calibration_of
from statecache.compose.mixing import Mixture
from statecache.engine.interface import Reading, Tokens
from statecache.engine.nn import packing
from statecache.engine.nn.batching import in_batches, needing_room_for
from statecache.engine.nn.coding import CODING_BYTES, Coder
from statecache.engine.nn.mamba2 import Mamba2, Memory
from statecache.engine.nn.resident import ResidentStates
from statecache.engine.nn.transfer import Download, Tensors, upload
from statecache.errors import ModelError
from statecache.model.state import Floats, Recurrent, State, state_shapes
from statecache.model.weights import Weights

# The most tokens in a batch, and the most bytes that its packed states may take. On a GPU these
# also keep every tensor within the 32-bit offsets of mamba-ssm's kernels.
BATCH_LIMITS = {"cpu": (2048, 32 * 2**20), "cuda": (8192, 1280 * 2**20)}
MOST_BATCH_CHUNKS = 256
RESIDENT_SHARE = 0.25  # of the GPU memory that the weights leave free
MIXED_AT_ONCE = 16  # states, which bounds the memory that a mixture needs


class TorchEngine:
    backend = "reference"
    slice_tokens = 512  # long input is read in slices, which bounds the activations

    def __init__(self, weights: Weights, device: str, precision: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self.config, self.device = weights.config, torch.empty(0, device=device).device
        with needing_room_for(f"the model's {precision} weights"):
            dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
            self.model = Mamba2.load(weights, device, dtype)

        self._copy_stream, capacity_bytes = None, 0
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            self._copy_stream = torch.cuda.Stream()
            capacity_bytes = int(RESIDENT_SHARE * torch.cuda.mem_get_info()[0])
        self.residents = ResidentStates(self.device, capacity_bytes, threads)
        self._coder = lru_cache(1)(partial(Coder, device=self.device))

    def read(self, batch: Sequence[Tokens], starts: Sequence[State]) -> list[State]:
        states: list[State] = []

        def launch(rows: list[Tokens]) -> Download:
            _, memory = self.advance(rows, self._upload(starts[len(states) :][: len(rows)]))
            return Download(memory._asdict(), self._copy_stream)

        for download in self._in_batches(launch, batch, "fp32"):
            states += (Recurrent(**row) for row in download.rows())
        return states

    def encode(self, chunks: Iterable[Tokens], start: State, codec: Codec) -> Iterator[Reading]:
        on_device = cache(lambda: self._upload([start]))  # a query seldom has chunks to encode

        def launch(batch: list[Tokens]) -> Download:
            starts = Recurrent(*(t.expand(len(batch), *t.shape[1:]) for t in on_device()))
            summaries, packed = self._read_packed(batch, starts, codec)
            extras = {"summary": summaries, "is_finite": packing.are_finite(packed)}
            return Download({**packed, **extras}, self._copy_stream)

        downloads = self._in_batches(launch, chunks, codec)
        if self._copy_stream:  # the GPU works on the next batch while the caller stores this one
            downloads = (this for this, _ in pairwise(chain(downloads, [None])) if this)
        for row in chain.from_iterable(download.rows() for download in downloads):
            if not row.pop("is_finite"):
                raise ModelError(NOT_FINITE)
            summary = row.pop("summary")
            row.pop("peak", None)
            yield Reading(row if isinstance(codec, str) else Coded(codec, row), summary)

    @needing_room_for("the states that are being composed")
    def stream(self, start: State | Mixture) -> "TorchStream":
        memory = self._add_up(start) if isinstance(start, Mixture) else self._upload([start])
        return TorchStream(self, memory)

    def resident(self, key: str) -> Packed | None:
        return self.residents.get(key)

    @torch.inference_mode()
    def advance(
        self, batch: Sequence[Tokens], memory: Memory, last: int = 1
    ) -> tuple[list[Tensor], Memory]:
        """The residuals of each sequence's `last` tokens, (last, d_model), and the new memory."""
        log_decay = torch.zeros_like(memory.log_decay)
        ends = [log_decay.new_empty(0, self.config.d_model)] * len(batch)
        for first in range(0, max(map(len, batch)), self.slice_tokens):
            pieces = [row[first : first + self.slice_tokens] for row in batch]
            residuals, memory = self._read_slice(pieces, memory)
            log_decay += memory.log_decay
            ends = [torch.cat([a, b[-last:]])[-last:] for a, b in zip(ends, residuals, strict=True)]
        return ends, memory._replace(log_decay=log_decay)

    def advance_stream(self, stream: "TorchStream", tokens: Tokens, last: int) -> Tensor:
        [residuals], stream.memory = self.advance([tokens], stream.memory, last)
        return residuals

    def _in_batches(
        self, launch: Callable[[list[Tokens]], Download], chunks: Iterable[Tokens], codec: Codec
    ) -> Iterator[Download]:
        most_tokens, most_bytes = BATCH_LIMITS[self.device.type]
        per_value = packing.BYTES_PER_VALUE[codec] if isinstance(codec, str) else CODING_BYTES
        state_bytes = per_value * math.prod(state_shapes(self.config).ssm)
        most_chunks = min(max(1, most_bytes // state_bytes), MOST_BATCH_CHUNKS)
        return in_batches(launch, chunks, most_chunks, most_tokens, self.residents.release)

    def _read_slice(self, rows: Sequence[Tokens], start: Memory) -> tuple[list[Tensor], Memory]:
        """Each row's residuals, (its length, d_model), and the new memory. A row may be empty."""
        lengths = np.array([len(row) for row in rows])
        padded = np.array([[*row, *[0] * (lengths.max() - len(row))] for row in rows])
        residuals, memory = self.model(
            upload(padded, self.device), upload(lengths, self.device), start
        )
        return [row[:length] for row, length in zip(residuals, lengths, strict=True)], memory

    def _read_packed(
        self, batch: Sequence[Tokens], start: Memory, codec: Codec
    ) -> tuple[Tensor, Tensors]:
        """The summaries and the packed states, both with the batch as their first axis."""
        ends, memory = self.advance(batch, start)
        if not isinstance(codec, str):
            return torch.cat(ends), self._coder(codec).pack(memory)
        packed: dict[str, Tensor] = {}
        for part, values in memory._asdict().items():
            packed |= packing.pack_part(part, values, codec)
        return torch.cat(ends), packed

    def _add_up(self, mixture: Mixture) -> Memory:
        """The twin of compose.mixing.add_up, but for `log_decay`, which no stream reads."""
        shapes = state_shapes(self.config)
        total = Recurrent(*(torch.zeros(shape, device=self.device) for shape in shapes))
        if mixture.prefix is not None:
            prefix = {"ssm": upload(mixture.prefix.ssm, self.device)}
            packing.add_ssms(total.ssm, upload(mixture.prefix_weights[None], self.device), [prefix])
        for first in range(0, len(mixture.states), MIXED_AT_ONCE):
            some = slice(first, first + MIXED_AT_ONCE)
            states = self.residents.fetch(mixture.states[some], mixture.keys[some])
            weights, tails = mixture.weights[some], mixture.tail_weights[some]
            if calibration := calibration_of(states[0]):
                factors = upload(calibration.factors(weights, tails, states), self.device)
                shares = upload(weights.sum(0), self.device), float(tails.sum())
                self._coder(calibration).add(total, factors, shares, states)
            else:
                self._add_ssms(total.ssm, upload(weights, self.device), states)
                packing.add_tails(total.conv, upload(tails, self.device), states)
        return Recurrent(*(part[None] for part in total))

    def _add_ssms(self, total: Tensor, weights: Tensor, states: Sequence[Tensors]) -> None:
        packing.add_ssms(total, weights, states)

    def _upload(self, states: Sequence[State]) -> Memory:
        parts = ([upload(a, self.device) for a in arrays] for arrays in zip(*states, strict=True))
        return Recurrent(*map(torch.stack, parts))


class TorchStream:
    def __init__(self, engine: TorchEngine, memory: Memory) -> None:
        self._engine, self.memory = engine, memory

    @needing_room_for("the text that is being read")
    @torch.inference_mode()
    def feed(self, tokens: Tokens, last: int = 1) -> Floats:
        self._residuals = self._engine.advance_stream(self, tokens, max(last, 1))
        return self._engine.model.logits(self._residuals)[:last].cpu().numpy()

    def fork(self) -> "TorchStream":
        return TorchStream(self._engine, Recurrent(*(part.clone() for part in self.memory)))

    def summary(self) -> Floats:
        return self._residuals[-1].cpu().numpy()
