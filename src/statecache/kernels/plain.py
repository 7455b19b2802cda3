"""The kernels' twins in numpy, which run when the extension is absent. They use one thread."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Halves = NDArray[np.float16]
Bytes = NDArray[np.int8]


def quantize(values: Floats, threads: int = 1) -> tuple[Bytes, Floats]:
    _check("values", values, np.float32, values.shape)
    scales = np.abs(values).max(-2, keepdims=True, initial=0) / np.float32(127)
    scales[scales < np.finfo(np.float32).smallest_normal] = 0
    usable = np.isfinite(scales) & (scales > 0)
    ratios = np.divide(values, scales, out=np.zeros_like(values), where=usable)
    return np.rint(ratios).astype(np.int8, order="C"), scales


def mix(
    weights: Floats, values: Sequence[Bytes], scales: Sequence[Floats], threads: int = 1
) -> Floats:
    if not values:
        raise ValueError("there are no states to mix")
    layers, heads, _, d_state = values[0].shape
    _check("weights", weights, np.float32, (len(values), layers, heads))
    total = np.zeros(values[0].shape, np.float32)
    for weight, ints, scale in zip(weights[..., None, None], values, scales, strict=True):
        _check("values", ints, np.int8, total.shape)
        _check("scales", scale, np.float32, (layers, heads, 1, d_state))
        total += weight * np.where(weight == 0, 0, scale) * ints
    return total


def mix_halves(weights: Floats, values: Sequence[Halves], threads: int = 1) -> Floats:
    if not values:
        raise ValueError("there are no states to mix")
    matrices, _ = values[0].shape
    _check("weights", weights, np.float32, (len(values), matrices))
    total = np.zeros(values[0].shape, np.float32)
    for weight, halves in zip(weights[..., None], values, strict=True):
        _check("values", halves, np.float16, total.shape)
        total += weight * halves
    return total


def _check(name: str, array: NDArray[np.generic], dtype: type, shape: tuple[int, ...]) -> None:
    if array.dtype != dtype:
        raise TypeError(f"{name} has dtype {array.dtype}, not {dtype.__name__}")
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, not {shape}")
