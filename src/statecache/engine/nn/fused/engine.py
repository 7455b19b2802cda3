"""The torch engine with its heavy steps replaced by kernels, for a plain Mamba-2."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from statecache.arrays import Tokens
from statecache.codec.packing import Codec
from statecache.engine.nn import packing
from statecache.engine.nn.engine import TorchEngine, TorchStream
from statecache.engine.nn.fused import state_kernels
from statecache.engine.nn.fused.layer_kernels import Layout
from statecache.engine.nn.fused.model import FusedMamba2, Keep
from statecache.engine.nn.fused.replay import WIDTHS, Replayer
from statecache.engine.nn.memory import Memory
from statecache.engine.nn.transfer import Tensors, upload
from statecache.model.state import Recurrent

LENGTH_MULTIPLE = 16  # whole tiles; and Triton compiles anew for sizes that 16 does not divide


class FusedEngine(TorchEngine):
    backend = "mamba-ssm"
    slice_tokens = 8192

    @cached_property
    def fused(self) -> FusedMamba2:
        return FusedMamba2(self.model)

    @cached_property
    def replayer(self) -> Replayer:
        return Replayer(self.fused, self.model.zero_memory(1))

    def advance_stream(self, stream: TorchStream, tokens: Tokens, last: int) -> Tensor:
        if len(tokens) > WIDTHS[-1]:
            return super().advance_stream(stream, tokens, last)
        self.pause()
        return self.replayer.advance(stream, tokens, last)

    def _read_slice(self, rows: Sequence[Tokens], start: Memory) -> tuple[list[Tensor], Memory]:
        ssm = start.states.ssm.new_empty(start.states.ssm.shape)
        residuals, *rest = self._run(rows, start, lambda layer, new: ssm[:, layer].copy_(new))
        return residuals, Memory(Recurrent(ssm, *rest))

    def _read_packed(
        self, batch: Sequence[Tokens], start: Memory, codec: Codec
    ) -> tuple[Tensor, Tensors]:
        if codec != "int8" or max(map(len, batch)) > self.slice_tokens:
            return super()._read_packed(batch, start, codec)
        before = start.states.ssm
        values = before.new_empty(before.shape, dtype=torch.int8)
        scales = before.new_empty(before[..., :1, :].shape)

        def quantize(layer: int, ssm: Tensor) -> None:
            state_kernels.quantize(ssm, values[:, layer], scales[:, layer])

        residuals, conv, log_decay = self._run(batch, start, quantize)
        packed = {"ssm": values, "ssm_scale": scales, "log_decay": log_decay}
        summaries = torch.stack([residual[-1] for residual in residuals])
        packed |= packing.pack_part("conv", conv, "int8")
        return summaries, packed | {"is_finite": packing.are_finite(packed)}

    def _add_ssms(self, total: Tensor, weights: Tensor, states: Sequence[Tensors]) -> None:
        by_column = total[..., :1, :].shape
        are_int8 = all(
            it["ssm"].dtype == torch.int8 and it.get("ssm_scale", total).shape == by_column
            for it in states
        )
        (state_kernels if are_int8 else packing).add_ssms(total, weights, states)

    def _run(
        self, rows: Sequence[Tokens], start: Memory, keep: Keep
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """Each row's residuals, the conv tails and the log decays."""
        lengths = [len(row) for row in rows]
        tokens = upload(np.fromiter(chain(*rows), np.int32), self.device)
        bounds = upload(np.cumsum([0, *lengths], dtype=np.int32), self.device)
        layout = Layout(bounds, max(lengths) + -max(lengths) % LENGTH_MULTIPLE)
        residual, conv, log_decay = self.fused(tokens, layout, start.states, keep)
        return list(residual.split(lengths)), conv, log_decay
