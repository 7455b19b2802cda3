"""A checkpoint's tensors in the layout that the kernels read (kernels/cpp/model.h)."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from statecache.kernels.compiled import PANEL_WIDTH, STRANDS
from statecache.model.state import Floats
from statecache.model.weights import Weights

LAYOUT_VERSION = 2  # raise it whenever `pack` would give other bytes

NamedArrays = Iterator[tuple[str, NDArray[Any]]]


def pack(weights: Weights, precision: str) -> NamedArrays:
    """Reads one tensor at a time, so a model need not fit in memory as float32."""
    yield from _matrix("embedding", weights["backbone.embeddings.weight"], precision)
    for layer in range(weights.config.layers):
        for name, array in _layer(weights, f"backbone.layers.{layer}", precision):
            yield f"{layer}.{name}", array
    yield "final_norm", weights["backbone.norm_f.weight"]
    if not weights.config.tied:
        yield from _matrix("head", weights["lm_head.weight"], precision)


def _layer(weights: Weights, prefix: str, precision: str) -> NamedArrays:
    config = weights.config

    def mixer(name: str) -> Floats:
        return weights[f"{prefix}.mixer.{name}"]

    yield "norm", weights[f"{prefix}.norm.weight"]

    z, xBC, dt = np.split(mixer("in_proj.weight"), [config.d_inner, -config.heads])
    in_proj = np.concatenate([_padded(part, PANEL_WIDTH) for part in (xBC, dt, z)])
    yield from _matrix("in_proj", in_proj, precision)

    bias = mixer("conv1d.bias") if config.conv_bias else np.zeros(config.channels, np.float32)
    yield "conv", _panels(np.column_stack([mixer("conv1d.weight")[:, 0], bias]))
    yield "dt_bias", mixer("dt_bias")
    yield "A", -np.exp(mixer("A_log"))
    yield "D", mixer("D")
    yield "gate_norm", mixer("norm.weight")
    yield from _matrix("out_proj", mixer("out_proj.weight"), precision)


def _matrix(name: str, matrix: Floats, precision: str) -> NamedArrays:
    """`matrix` is (outputs, inputs)."""
    if precision == "fp32":
        yield name, _panels(matrix)
        return
    ints, output_scales, input_scales = _round_to_int8(matrix)
    panels = _panels(_padded(ints, 4 * STRANDS, axis=1).reshape(len(ints), -1, 2))  # of pairs
    lines = panels.reshape(len(panels), -1, STRANDS, 2, PANEL_WIDTH, 2)
    yield name, np.ascontiguousarray(np.moveaxis(lines, 2, 0))
    yield f"{name}.output_scales", _padded(output_scales, PANEL_WIDTH)
    yield f"{name}.input_scales", input_scales


def _round_to_int8(matrix: Floats) -> tuple[NDArray[np.int8], Floats, Floats]:
    """Factor `matrix` as output_scales[i] * ints[i, k] * input_scales[k].

    A trained model meets its outlier channels with small columns, which one scale per output would
    round away. So the columns are first brought to one size, and the activations take up the rest.
    """
    input_scales = np.sqrt(np.einsum("ik,ik->k", matrix, matrix) / len(matrix))
    even = matrix / np.where(input_scales > 0, input_scales, 1)
    output_scales = np.maximum(even.max(1), -even.min(1)) / 127
    even /= np.where(output_scales > 0, output_scales, 1)[:, None]
    return np.rint(even, out=even).astype(np.int8), output_scales, input_scales


def _panels(array: NDArray[Any]) -> NDArray[Any]:
    """(outputs, inputs, ...) to (panels, inputs, PANEL_WIDTH, ...)."""
    panels = _padded(array, PANEL_WIDTH).reshape(-1, PANEL_WIDTH, *array.shape[1:])
    return np.ascontiguousarray(panels.swapaxes(1, 2))


def _padded(array: NDArray[Any], multiple: int, axis: int = 0) -> NDArray[Any]:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return np.pad(array, widths) if widths[axis][1] else array
