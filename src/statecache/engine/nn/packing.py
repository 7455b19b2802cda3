"""The codecs on tensors, so that only packed bytes cross the bus. The twins are in codec/."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from statecache.codec.calibration import Calibration
from statecache.codec.packing import FP16_PEAK
from statecache.engine.nn.transfer import Tensors, upload
from statecache.kernels.plain import STEPS_PER_OCTAVE, TRIED_STEPS, padded
from statecache.model.state import Recurrent

BYTES_PER_VALUE = {"fp32": 4, "fp16": 2, "int8": 1}  # the host packs any other codec
CODING_BYTES = 12  # the same for `auto`, which holds the state, and its columns twice


def pack_part(part: str, values: Tensor, codec: str) -> dict[str, Tensor]:
    """One of a `Recurrent`'s fields, with any leading axes."""
    if codec == "fp32" or part == "log_decay":
        return {part: values}
    values, scales = quantize(values) if (part, codec) == ("ssm", "int8") else _halve(values)
    return {part: values, f"{part}_scale": scales}


def are_finite(batch: Tensors) -> Tensor:
    """For each row. A value that is not finite spoils its scale, so float32 parts tell for all."""
    parts = [part.flatten(1) for part in batch.values() if part.dtype == torch.float32]
    return torch.stack([part.isfinite().all(1) for part in parts]).all(0)


def quantize(ssm: Tensor) -> tuple[Tensor, Tensor]:
    scales = ssm.abs().amax(-2, keepdim=True) / 127
    scales = scales.masked_fill(scales < torch.finfo(torch.float32).smallest_normal, 0)
    return (ssm / scales).nan_to_num_(0, 0, 0).round_().to(torch.int8), scales


def add_ssms(total: Tensor, weights: Tensor, states: Sequence[Tensors]) -> None:
    """total += Σ_k weights[k]·ssm_k, for weights of (states, layers, decays)."""
    is_by_head = weights.shape[1:] == total.shape[:2]
    weights = weights[..., None, None] if is_by_head else weights.view(-1, *total.shape)
    for weight, state in zip(weights, states, strict=True):
        total.addcmul_(state["ssm"], weight * state.get("ssm_scale", 1))


def add_tails(total: Tensor, weights: Tensor, states: Sequence[Tensors]) -> None:
    """The same for the conv tails, which are small enough to stack; weights are (states,)."""
    factors = weights[:, None, None, None]
    if "conv_scale" in states[0]:
        factors = factors * torch.stack([state["conv_scale"] for state in states])
    total += (factors * torch.stack([state["conv"] for state in states])).sum(0)


def _halve(values: Tensor) -> tuple[Tensor, Tensor]:
    scales = values.abs().amax((-2, -1), keepdim=True).clamp(min=1e-30) / FP16_PEAK
    return (values / scales).half(), scales


class Coder:
    """The codec `auto`: the twin of codec/calibration.py and of the kernels under it.

    It works on all of a state's columns at once, kept or not: a GPU likes few large steps.
    """

    def __init__(self, calibration: Calibration, device: torch.device) -> None:
        self.calibration = calibration
        profile, put = calibration.profile, partial(upload, device=device)
        self._row_scales = put(calibration.row_scales)
        self._bases = put(profile.bases).float()  # (layers, groups, d_state, d_state)
        self._mean_ssm = put(profile.mean_ssm) * put(profile.mean_scale)
        self._mean_conv, self._mean_columns = put(profile.mean_conv), put(calibration.mean_columns)
        self._kept, self._spreads = put(calibration.kept), put(calibration.spreads)
        self._top = 2 ** put(calibration.depths).float() - 1
        self._width = padded(calibration.head_dim)
        owners, bits = np.nonzero(np.arange(8) < calibration.depths[:, None])  # of each plane
        self._owners, self._shifts = put(owners), put(bits.astype(np.uint8))[:, None]
        self._places = torch.arange(8, dtype=torch.uint8, device=device)

    def pack(self, memory: Recurrent[Tensor]) -> Tensors:
        """Of a batch. The part `peak` tells whether each row was finite, and is not to be kept."""
        columns = (self._columns(memory)[:, self._kept] - self._mean_columns) / self._row_scales
        peaks = columns.abs().amax(-1).clamp(min=1e-30)
        widest = (STEPS_PER_OCTAVE * (peaks / (self._spreads * (self._top + 1) / 2)).log2()).ceil()
        tried = torch.stack([widest - less for less in TRIED_STEPS]).clamp(-128, 127)
        errors = torch.stack([self._rounded(columns, steps)[1] for steps in tried])
        steps = tried.gather(0, errors.argmin(0, keepdim=True))[0]
        levels = self._rounded(columns, steps)[0].to(torch.uint8)
        bits = (levels[:, self._owners] >> self._shifts & 1).unflatten(-1, (-1, 8))
        planes = (bits << self._places).sum(-1, dtype=torch.uint8)
        packed = {"planes": planes, "steps": steps.to(torch.int8), "log_decay": memory.log_decay}
        return packed | {"peak": peaks.sum(-1, keepdim=True)}

    def add(
        self,
        total: Recurrent[Tensor],
        factors: Tensor,
        shares: tuple[Tensor, float],
        states: Sequence[Tensors],
    ) -> None:
        """Add a mixture to `total`. `shares` are the sums of its weights, and of its tails'."""
        by_plane = factors.new_zeros(len(self._owners), self._width)
        for factor, state in zip(factors[:, self._owners, None], states, strict=True):
            by_plane.addcmul_((state["planes"][..., None] >> self._places & 1).flatten(1), factor)
        columns = factors.new_zeros(len(self.calibration.bits), self._width)
        columns[self._kept] = -(factors.sum(0) * self._top / 2)[:, None]
        columns.index_put_((self._kept[self._owners],), by_plane * (1 << self._shifts), True)
        columns[self._kept] *= self._row_scales

        layers, heads, head_dim, d_state = total.ssm.shape
        of_heads, tails = columns.tensor_split([layers * heads * d_state])
        grouped = of_heads.view(*self._bases.shape[:2], -1, d_state, self._width)[..., :head_dim]
        total.ssm.add_((grouped.mT @ self._bases[:, :, None]).flatten(1, 2))
        total.ssm.addcmul_(self._mean_ssm, shares[0][..., None, None])
        total.conv.mT.add_(
            tails.view(layers, -1)[:, : total.conv[0].numel()].view_as(total.conv.mT)
        )
        total.conv.add_(self._mean_conv, alpha=shares[1])

    def _columns(self, memory: Recurrent[Tensor]) -> Tensor:
        """(batch, every column of the profile, width)."""
        grouped = memory.ssm.unflatten(2, (self._bases.shape[1], -1))
        heads = torch.einsum("lgcn,blghpn->blghcp", self._bases, grouped).flatten(1, 4)
        tails = memory.conv.mT.flatten(2)
        tails = pad(tails, (0, -tails.shape[-1] % self._width)).view(len(tails), -1, self._width)
        return torch.cat([pad(heads, (0, self._width - heads.shape[-1])), tails], 1)

    def _rounded(self, columns: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """The levels, and each column's squared error."""
        relative, top = (steps / STEPS_PER_OCTAVE).exp2(), self._top[:, None]
        exact = columns / (self._spreads * relative)[..., None] + top / 2
        levels = exact.round().clamp(min=0).minimum(top)
        return levels, (exact - levels).square().sum(-1) * relative**2
