"""A checkpoint's tensors in the layout that the kernels read (kernels/cpp/model.h)."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from statecache.arrays import Floats
from statecache.kernels.compiled import PANEL_WIDTH, STRANDS
from statecache.model.config import EMBEDDINGS, FINAL_NORM, HEAD
from statecache.model.layers import AttentionLayer, Mamba2Layer
from statecache.model.weights import Weights

LAYOUT_VERSION = 3  # raise it whenever `pack` would give other bytes

NamedArrays = Iterator[tuple[str, NDArray[Any]]]
Tensors = Callable[[str], Floats]  # those of one part of a block, by name


def pack(weights: Weights, precision: str) -> NamedArrays:
    """Reads one tensor at a time, so a model need not fit in memory as float32.

    The scales of the residual and of the logits go into the weights.
    """
    config = weights.config
    # Unmixing magnifies rounding errors, and the seeded circuit of such a model (train/) has small
    # weights beside large ones. So its blocks, a small part of it, are not quantised.
    of_blocks = "fp32" if weights.is_unmixed else precision
    column_sizes = _column_peaks if weights.is_unmixed else _column_rms
    yield from _matrix("embedding", weights[EMBEDDINGS], precision, column_sizes)
    for layer in range(config.layers):
        for name, array in _block(weights, layer):
            if name.endswith("_proj"):
                scale = np.float32(config.residual_scale if name.endswith("out_proj") else 1)
                yield from _matrix(f"{layer}.{name}", scale * array, of_blocks, _column_rms)
            else:
                yield f"{layer}.{name}", array
    yield "final_norm", weights[FINAL_NORM] * np.float32(config.logit_scale)
    if not config.tied:
        yield from _matrix("head", weights[HEAD], precision, column_sizes)
    if config.attention:
        yield "frequencies", np.array(config.attention.frequencies, np.float32)


def _block(weights: Weights, layer: int) -> NamedArrays:
    """Its matrices are still plain."""
    config, prefix = weights.config, f"backbone.layers.{layer}"
    mixer = config.mixer(layer)
    yield "norm", weights[f"{prefix}.norm.weight"]
    yield from MIXERS[type(mixer)](mixer, lambda name: weights[f"{prefix}.mixer.{name}"])
    if config.d_mlp:
        yield "mlp.norm", weights[f"{prefix}.mlp_norm.weight"]
        yield from _mlp(lambda name: weights[f"{prefix}.mlp.{name}"])


def _mamba2(layer: Mamba2Layer, tensor: Tensors) -> NamedArrays:
    z, xBC, dt = np.split(tensor("in_proj.weight"), [layer.d_inner, -layer.heads])
    yield "in_proj", np.concatenate([_padded(part, PANEL_WIDTH) for part in (xBC, dt, z)])
    bias = tensor("conv1d.bias") if layer.conv_bias else np.zeros(layer.channels, np.float32)
    yield "conv", _panels(np.column_stack([tensor("conv1d.weight")[:, 0], bias]))
    yield "dt_bias", tensor("dt_bias")
    yield "A", -np.exp(tensor("A_log"))
    yield "D", tensor("D")
    yield "gate_norm", tensor("norm.weight")
    yield "out_proj", tensor("out_proj.weight")


def _attention(layer: AttentionLayer, tensor: Tensors) -> NamedArrays:
    q, k, v, o = (tensor(f"{part}_proj.weight") for part in "qkvo")
    yield "in_proj", np.concatenate([q * np.float32(layer.scale), k, v])
    yield "out_proj", o


def _mlp(tensor: Tensors) -> NamedArrays:
    gate, up = (_padded(tensor(f"{part}_proj.weight"), PANEL_WIDTH) for part in ("gate", "up"))
    d_model = gate.shape[1]
    in_turn = np.stack([part.reshape(-1, PANEL_WIDTH, d_model) for part in (gate, up)], 1)
    yield "mlp.in_proj", in_turn.reshape(-1, d_model)
    yield "mlp.out_proj", tensor("down_proj.weight")


MIXERS: dict[type, Callable[[Any, Tensors], NamedArrays]] = {
    Mamba2Layer: _mamba2,
    AttentionLayer: _attention,
}


def _matrix(
    name: str, matrix: Floats, precision: str, column_sizes: Callable[[Floats], Floats]
) -> NamedArrays:
    """`matrix` is (outputs, inputs)."""
    if precision == "fp32":
        yield name, _panels(matrix)
        return
    input_scales = column_sizes(matrix)
    ints, output_scales = _round_to_int8(matrix, input_scales)
    panels = _panels(_padded(ints, 4 * STRANDS, axis=1).reshape(len(ints), -1, 2))  # of pairs
    lines = panels.reshape(len(panels), -1, STRANDS, 2, PANEL_WIDTH, 2)
    yield name, np.ascontiguousarray(np.moveaxis(lines, 2, 0))
    yield f"{name}.output_scales", _padded(output_scales, PANEL_WIDTH)
    yield f"{name}.input_scales", input_scales


def _round_to_int8(matrix: Floats, input_scales: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Factor `matrix` as output_scales[i] * ints[i, k] * input_scales[k].

    A trained model meets its outlier channels with small columns, which one scale per output would
    round away. So the columns are first brought to one size, and the activations take up the rest.
    """
    even = matrix / np.where(input_scales > 0, input_scales, 1)
    output_scales = np.maximum(even.max(1), -even.min(1)) / 127
    even /= np.where(output_scales > 0, output_scales, 1)[:, None]
    return np.rint(even, out=even).astype(np.int8), output_scales


def _column_rms(matrix: Floats) -> Floats:
    return np.sqrt(np.einsum("ik,ik->k", matrix, matrix) / len(matrix))


def _column_peaks(matrix: Floats) -> Floats:
    """For embeddings with columns that flag a few tokens, such as the question words.

    Divided by its tiny RMS, a flag would dwarf the rest of its row, which would be rounded away.
    """
    return np.abs(matrix).max(0)


def _panels(array: NDArray[Any]) -> NDArray[Any]:
    """(outputs, inputs, ...) to (panels, inputs, PANEL_WIDTH, ...)."""
    panels = _padded(array, PANEL_WIDTH).reshape(-1, PANEL_WIDTH, *array.shape[1:])
    return np.ascontiguousarray(panels.swapaxes(1, 2))


def _padded(array: NDArray[Any], multiple: int, axis: int = 0) -> NDArray[Any]:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return np.pad(array, widths) if widths[axis][1] else array
