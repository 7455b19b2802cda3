"""The codecs on tensors, so that only packed bytes cross the bus. Twins of codec/fixed/."""

from collections.abc import Sequence

import torch
from torch import Tensor

from statecache.codec.fixed import fp16
from statecache.engine.nn.transfer import Tensors

BYTES_PER_VALUE = {"fp32": 4, "fp16": 2, "int8": 1}  # the host packs any other codec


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
    scales = values.abs().amax((-2, -1), keepdim=True).clamp(min=1e-30) / fp16.PEAK
    return (values / scales).half(), scales
