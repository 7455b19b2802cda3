"""The wiring of circuit.py that training must not move.

Gradient noise would soon bend the exact path from a chunk's embeddings to the logits, so pointer
layers learn only their keys and queries.
"""

import math

import numpy as np
from numpy.typing import NDArray

from statecache.model.config import EMBEDDINGS, FINAL_NORM
from statecache.model.weights import Weights
from statecache.train.lanes import LEAST_D_MODEL, Lanes

Masks = dict[str, NDArray[np.bool_]]


def held_entries(weights: Weights) -> Masks:
    """Of each tensor that has any, which entries. Empty for a model without pointer layers."""
    config, lanes = weights.config, Lanes(weights.config.d_model)
    layers, token = [f"backbone.layers.{index}." for index in range(config.layers)], lanes.token

    def writes_tokens(layer: str) -> bool:
        return bool(weights[f"{layer}mixer.out_proj.weight"][lanes.meaning].any())

    if not config.is_plain_mamba2 or config.d_model < LEAST_D_MODEL or writes_tokens(layers[0]):
        return {}
    shapes, held, sizes = config.tensor_shapes(), Masks(), config.mamba2

    def hold(name: str, *indices: int | slice | tuple[slice, slice]) -> None:
        mask = held.setdefault(name, np.zeros(shapes[name], bool))
        for index in indices:
            mask[index] = True

    hold(EMBEDDINGS, slice(None))
    hold(FINAL_NORM, token)

    last = sizes.d_inner - 1  # the channel that notes when the question begins
    hold(f"{layers[0]}mixer.in_proj.weight", last, sizes.d_inner + last, -1)
    hold(f"{layers[0]}mixer.conv1d.weight", last)
    hold(f"{layers[0]}mixer.conv1d.bias", last)
    hold(f"{layers[0]}mixer.A_log", -1)

    heads = slice(0, math.ceil(token.stop / sizes.head_dim))
    x_rows, dt_rows = _moved(token, sizes.d_inner), _moved(heads, sizes.d_inner + sizes.channels)
    for layer in layers:
        hold(f"{layer}mixer.out_proj.weight", token)
        if not writes_tokens(layer):
            continue
        hold(f"{layer}mixer.in_proj.weight", token, x_rows, dt_rows)
        hold(f"{layer}mixer.out_proj.weight", (slice(None), token))
        for name in ("norm.weight", "mixer.conv1d.weight", "mixer.conv1d.bias"):
            hold(layer + name, token)
        hold(f"{layer}mixer.norm.weight", token)
        for name in ("mixer.D", "mixer.A_log", "mixer.dt_bias"):
            hold(layer + name, heads)
    return held


def _moved(rows: slice, by: int) -> slice:
    return slice(rows.start + by, rows.stop + by)
