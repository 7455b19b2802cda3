"""A state is rounded once, to be stored; composition and decoding are in float32.

A packed state has the parts `ssm`, `conv` and `log_decay` for recurrent layers, and `keys` and
`values` for attention layers. It can be read without knowing its codec, unless it is `Coded`.
"""

from collections.abc import Container, Sequence

import numpy as np

from statecache import kernels
from statecache.arrays import Floats
from statecache.codec.calibration import Calibration, Coded
from statecache.errors import ModelError
from statecache.model.config import Config
from statecache.model.state import (
    KVCache,
    KVSegment,
    Packed,
    Recurrent,
    State,
    weighted,
    zero_state,
)
from statecache.store.config import StateSize
from statecache.store.shard_files import size_of

Codec = str | Calibration  # a name in PACKERS, or the calibration of `auto`

KV_PARTS = ("keys", "values")
NOT_FINITE = (
    "the model produced a state that is not finite, and it was not stored: "
    "try --precision fp32, or check the model's weights"
)
FP16_PEAK = 2.0**15  # a matrix's largest value is scaled to this, as fp16 ends at 65,504


def pack(state: State, codec: Codec, threads: int = 1) -> Packed:
    """Of the keys and values, only those of the latest read: the prefix's are stored once."""
    recurrent, attended = state
    packed = pack_parts(attended.runs[-1].parts, codec, threads) if attended.runs else {}
    if recurrent is None:
        return packed
    if isinstance(codec, str):
        return pack_parts(recurrent._asdict(), codec, threads) | packed
    with np.errstate(invalid="ignore"):
        if (coded := codec.pack(recurrent, threads)) is None:
            raise ModelError(NOT_FINITE)
    return Coded(codec, coded | packed)


def pack_parts(parts: Packed, codec: Codec, threads: int = 1) -> dict[str, np.ndarray]:
    """Decays stay exact. Under a calibration keys and values are int8, for codec/kv.py to take."""
    pack_part = PACKERS[codec if isinstance(codec, str) else "int8"]
    packed: dict[str, np.ndarray] = {}
    with np.errstate(invalid="ignore"):
        for part, values in parts.items():
            packed |= {part: values} if part == "log_decay" else pack_part(part, values, threads)
    # A value that is not finite spoils its scale, so the float32 parts tell for all.
    if not all(np.isfinite(part).all() for part in packed.values() if part.dtype == np.float32):
        raise ModelError(NOT_FINITE)
    return {name: np.ascontiguousarray(part) for name, part in packed.items()}


def packed_bytes(config: Config, codec: Codec, without: Container[str] = ()) -> StateSize:
    """Of a chunk's state, `without` those parts."""

    def size(tokens: int) -> int:
        recurrent, attended = zero_state(config, tokens)
        parts = recurrent._asdict() if recurrent else {}
        parts |= attended.runs[0].parts if attended.runs else {}
        # All layers pack alike, and a large model's would take seconds.
        return sum(
            len(it) * size_of(pack_parts({name: it[:1]}, codec))
            for name, it in parts.items()
            if name not in without
        )

    one, two = size(1), size(2)
    return StateSize(2 * one - two, two - one)


def unpacked(state: State) -> State:
    """A copy, with its KV segments in float32."""
    recurrent, (segments, position) = state
    exact = (
        KVSegment({p: unpack_part(segment.parts, p) for p in KV_PARTS}, segment.bias)
        for segment in segments
    )
    copies = recurrent and Recurrent(*(part.copy() for part in recurrent))
    return State(copies, KVCache(tuple(exact), position))


def view_as_state(exact: Packed) -> State:
    """A state that shares the arrays of one packed in fp32."""
    recurrent = Recurrent(*map(exact.__getitem__, Recurrent._fields)) if "ssm" in exact else None
    if "keys" not in exact:
        return State(recurrent)
    segment = segment_in(exact)
    return State(recurrent, KVCache((segment,), segment.tokens))


def segment_in(packed: Packed, bias: float = 0.0) -> KVSegment:
    return KVSegment(
        {name: part for name, part in packed.items() if name.startswith(KV_PARTS)}, bias
    )


def decoded(packed: Packed) -> Packed:
    """With the parts `ssm` and `conv`, whatever its codec."""
    if not isinstance(packed, Coded):
        return packed
    return {**packed.unpack()._asdict(), **segment_in(packed).parts}


def with_parts(packed: Packed, parts: Packed) -> Packed:
    """`parts`, with the calibration of `packed`."""
    return Coded(packed.calibration, parts) if isinstance(packed, Coded) else parts


def calibration_of(packed: Packed) -> Calibration | None:
    return packed.calibration if isinstance(packed, Coded) else None


def unpack_part(packed: Packed, part: str) -> Floats:
    """Always a new array: `packed` may be a view of a file."""
    return packed[part].astype(np.float32, copy=False) * packed.get(f"{part}_scale", 1)


def weighted_sum(part: str, weights: Floats, states: Sequence[Packed], threads: int = 1) -> Floats:
    """Σ_k weights[k]·part_k, for `ssm` by layer and decay, or for `conv` by layer."""
    values = [state[part] for state in states]
    scales = [np.asarray(state.get(f"{part}_scale", 1)) for state in states]
    (*matrices, _, columns), kinds = values[0].shape, {each.dtype.name for each in values}
    is_by_matrix = part == "conv" or [*weights.shape[1:]] == matrices
    is_by_column = part == "ssm" and scales[0].shape == (*matrices, 1, columns)
    if is_by_matrix and kinds == {"int8"} and is_by_column:
        return kernels.mix(weights, values, scales, threads)
    if is_by_matrix and kinds == {"float16"} and scales[0].shape == (*matrices, 1, 1):
        factors = (weights * np.stack(scales)[..., 0, 0]).reshape(len(states), -1)
        rows = [each.reshape(factors.shape[1], -1) for each in values]
        return kernels.mix_halves(factors, rows, threads).reshape(values[0].shape)
    total = np.zeros(values[0].shape, np.float32)
    for weight, state in zip(weights, states, strict=True):
        total += weighted(unpack_part(state, part), weight)
    return total


def _fp32(part: str, values: Floats, threads: int) -> Packed:
    return {part: values}


def _fp16(part: str, values: Floats, threads: int) -> Packed:
    """With a scale for each matrix, so that no value overflows."""
    peak = np.abs(values).max(axis=(-2, -1), keepdims=True, initial=1e-30)
    scale = peak / np.float32(FP16_PEAK)
    return {part: (values / scale).astype(np.float16), f"{part}_scale": scale}


def _int8(part: str, values: Floats, threads: int) -> Packed:
    """With a scale for each layer, head and channel."""
    if part == "conv":  # which is small
        return _fp16(part, values, threads)
    ints, scale = kernels.quantize(values, threads)
    return {part: ints, f"{part}_scale": scale}


# The codecs that need no calibration, each also named in `settings.CodecName`.
# A packer takes matrices, (..., rows, columns), and gives an array like them, named `part`, in
# float32, float16 or int8. It may add a float32 `<part>_scale` to multiply by, of (..., 1, columns)
# or (..., 1, 1). A value that is not finite must spoil a float32 array.
PACKERS = {"fp32": _fp32, "fp16": _fp16, "int8": _int8}
