"""The codecs. A state is rounded once, to be stored; composition and decoding are in float32.

A packed state has the parts `ssm`, `conv` and `log_decay`. Where `<part>_scale` stands beside
one, the values are their product, so it can be read without knowing its codec. Only a `Coded`
state, of the codec `auto`, is otherwise.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from statecache import kernels
from statecache.codec.calibration import Calibration, Coded
from statecache.errors import ModelError
from statecache.model.state import Floats, Recurrent, State

Packed = Mapping[str, NDArray[Any]]
Codec = str | Calibration  # one of CODECS, or what `auto` has come to

FP16_PEAK = 2.0**15  # the largest value of each head is scaled to this, as fp16 ends at 65,504
NOT_FINITE = (
    "the model produced a state that is not finite, and it was not stored: "
    "try --precision fp32, or check the model's weights"
)


def _fp32(state: State, threads: int) -> Packed:
    return state._asdict()


def _fp16(state: State, threads: int) -> Packed:
    return {**_halved("ssm", state.ssm), **_halved("conv", state.conv)}


def _int8(state: State, threads: int) -> Packed:
    """One scale for each layer, head and state channel. The conv tail is small, and stays fp16."""
    ssm, scale = kernels.quantize(state.ssm, threads)
    return {"ssm": ssm, "ssm_scale": scale, **_halved("conv", state.conv)}


CODECS: dict[str, Callable[[State, int], Packed]] = {"fp32": _fp32, "fp16": _fp16, "int8": _int8}


def pack(state: State, codec: Codec, threads: int = 1) -> Packed:
    with np.errstate(invalid="ignore"):
        if isinstance(codec, Calibration):
            if (coded := codec.pack(state, threads)) is None:
                raise ModelError(NOT_FINITE)
            return coded
        packed = {**CODECS[codec](state, threads), "log_decay": state.log_decay}
    # A value that is not finite spoils its scale, so the float32 parts tell for all.
    if not all(np.isfinite(part).all() for part in packed.values() if part.dtype == np.float32):
        raise ModelError(NOT_FINITE)
    return {name: np.ascontiguousarray(part) for name, part in packed.items()}


def unpack(packed: Packed) -> State:
    packed = decoded(packed)
    return Recurrent(*(unpack_part(packed, part) for part in Recurrent._fields))


def decoded(packed: Packed) -> Packed:
    """With the parts `ssm` and `conv`, whatever its codec."""
    return packed.unpack()._asdict() if isinstance(packed, Coded) else packed


def calibration_of(packed: Packed) -> Calibration | None:
    return packed.calibration if isinstance(packed, Coded) else None


def unpack_part(packed: Packed, part: str, weight: Floats | float = 1) -> Floats:
    """Times `weight`. Always a new array: `packed` may be a view of a file."""
    return packed[part].astype(np.float32, copy=False) * (weight * packed.get(f"{part}_scale", 1))


def weighted_sum(part: str, weights: Floats, states: Sequence[Packed], threads: int = 1) -> Floats:
    """Σ_k weights[k]·part_k, for `ssm` by layer and head, or for `conv` by layer."""
    values = [state[part] for state in states]
    if all(each.dtype == np.int8 for each in values):
        return kernels.mix(weights, values, [state[f"{part}_scale"] for state in states], threads)
    if all(each.dtype == np.float16 for each in values):
        scales = np.stack([state[f"{part}_scale"][..., 0, 0] for state in states])
        factors = (weights * scales).reshape(len(states), -1)
        rows = [each.reshape(factors.shape[1], -1) for each in values]
        return kernels.mix_halves(factors, rows, threads).reshape(values[0].shape)
    total = np.zeros(values[0].shape, np.float32)
    for weight, state in zip(weights, states, strict=True):
        total += unpack_part(state, part, weight[..., None, None])
    return total


def _halved(part: str, values: Floats) -> Packed:
    peak = np.abs(values).max(axis=(-2, -1), keepdims=True, initial=1e-30)
    scale = peak / np.float32(FP16_PEAK)
    return {part: (values / scale).astype(np.float16), f"{part}_scale": scale}
