"""Layers that begin as a working retrieval circuit.

From an ordinary initialisation a small Mamba-2 takes long to find any use for its state. Here

    layer 0          keeps a fading bag of the rarer words, and notes when the question begins;
    layer 1          remembers the words that follow a question word;
    lookup layers    recall the token that followed this one before;
    pointer layers   store each of a chunk's tokens under what surrounds it, and add to the
                     question's token lane the sum of those tokens, each times its match.

Only pointers write to the token lane, and never in a chunk. So what reaches the logits is an exact
sum of the chunk's embeddings, which compose/unmixing.py can take apart. held.py keeps it so.
"""

import math

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from statecache.arrays import Floats
from statecache.model.config import FINAL_NORM, Config
from statecache.train.lanes import (
    ASKING,
    CONSTANT,
    FEATURES,
    IN_QUESTION,
    OPENING,
    RARITY,
    Lanes,
    width,
)
from statecache.train.recipe import NewModel

GAIN = 0.4  # so small a signal passes SiLU almost linearly
CURRENT, PREVIOUS = -1, -2  # taps of the convolution
LOOKAHEAD = 3  # tokens that a pointer's key sees beyond the token that it stores


def wire(config: Config, shape: NewModel, rng: Generator) -> dict[str, Floats]:
    """Every tensor but the embeddings."""
    layers = [_Layer(config, rng) for _ in range(config.layers)]
    for index, layer in enumerate(layers):
        if shape.pointer_layers:
            layer.keep_off_token_lane()
        if index == 0:
            layer.make_bag()
        elif index in shape.lookup_layers:
            layer.make_lookup()
        elif index in shape.pointer_layers:
            layer.make_pointer(0 if index == max(shape.pointer_layers) else LOOKAHEAD)
        elif index == 1:
            layer.make_question_kind()

    size = config.d_model
    tensors = {FINAL_NORM: np.full(size, 1.5 * size**-0.5, np.float32)}
    for index, layer in enumerate(layers):
        tensors |= {f"backbone.layers.{index}.{name}": t for name, t in layer.tensors.items()}
    return tensors


class _Layer:
    """A block's tensors, and views of their parts under the paper's names."""

    def __init__(self, config: Config, rng: Generator) -> None:
        sizes = self._sizes = config.mamba2
        self._rng, self._lanes = rng, Lanes(config.d_model)
        d_model, d_inner, heads = config.d_model, sizes.d_inner, sizes.heads
        tensors = {
            "norm.weight": np.ones(d_model),
            "mixer.in_proj.weight": self._noise(d_inner + sizes.channels + heads, d_model) * 0.6,
            "mixer.conv1d.weight": rng.uniform(-0.5, 0.5, (sizes.channels, 1, sizes.d_conv)),
            "mixer.conv1d.bias": np.zeros(sizes.channels),
            "mixer.dt_bias": np.full(heads, _inverse_softplus(0.1)),
            "mixer.A_log": np.log(np.geomspace(0.1, 4, heads)),
            "mixer.D": np.ones(heads),
            "mixer.norm.weight": np.ones(d_inner),
            "mixer.out_proj.weight": self._noise(d_model, d_inner) * 0.2,
        }
        self.tensors = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}

        _, in_proj, conv, bias, self.dt_bias, self.A_log, self.D, _, self.out = (
            self.tensors.values()
        )
        cuts = np.cumsum([d_inner, sizes.groups * sizes.d_state])
        self.z, xBC, self.dt = np.split(in_proj, [d_inner, -heads])
        self.x, self.B, self.C = np.split(xBC, cuts)
        self.x_taps, self.B_taps, self.C_taps = np.split(conv[:, 0], cuts)
        self.x_bias, self.B_bias, self.C_bias = np.split(bias, cuts)
        self.dt *= 0.2

    def keep_off_token_lane(self) -> None:
        self.out[self._lanes.token] = 0

    def make_bag(self) -> None:
        lanes, size = self._lanes, width(self._lanes.bag)
        heads = self._copy(slice(lanes.meaning.start, lanes.meaning.start + size), 0.75)
        self.out[lanes.bag, :size] = 0.8 * np.eye(size)
        for part in (self.B, self.C, self.B_taps, self.C_taps):
            part *= 0.05
        self.B_bias[:] = self.C_bias[:] = 0.2  # constant B and C: every token matches
        self.dt_bias[:], self.dt_bias[heads] = -4, -3
        self.dt[heads], self.dt[heads, RARITY] = 0, 0.35  # a rare word keeps 85% of the bag
        self.A_log[heads.stop :] = np.log(np.geomspace(20, 0.01, self._sizes.heads - heads.stop))
        self.A_log[heads] = np.log(1.25)
        self.dt[:, OPENING] = 2  # a question starts from an empty bag

        # The last channel is 0 until a question opens, and then never fades.
        self.dt[-1], self.A_log[-1] = 0, np.log(0.01)
        self._clear(slice(-1, None))
        self.x[-1, OPENING], self.out[IN_QUESTION, -1] = 0.45, 10
        self.x_taps[-1, CURRENT] = 1

    def make_question_kind(self) -> None:
        size, keys = width(self._lanes.notes), len(self.B) // 4
        heads = self._copy(slice(0, size), 0)
        self.x[:size, self._lanes.meaning] = self._noise(size, width(self._lanes.meaning))
        self.out[self._lanes.notes, :size] = 0.5 * np.eye(size)
        self.B *= 0.3
        self.C *= 0.3
        self.B[:keys], self.B[:keys, ASKING] = 0, 0.3
        self.B_taps[:keys] = 0, 0.4, 0.7, 0.7
        self.C_taps[:keys], self.C_bias[:keys] = 0, 0.2
        self.dt[heads], self.dt[heads, OPENING], self.A_log[heads] = 0, 10, np.log(0.3)
        self.dt_bias[heads.stop :] = -4
        self.A_log[heads.stop :] = np.log(np.geomspace(2, 30, self._sizes.heads - heads.stop))

    def make_lookup(self) -> None:
        token, notes = self._lanes.token, self._lanes.notes
        self.A_log[self._copy(token, 0.75)] = np.log(0.01)
        self.x[CONSTANT:FEATURES] = 0  # their sums would drown the rest
        self.out[notes, token] = 0.4 * np.eye(width(notes), width(token))
        self.B[:] = self.C[:] = self._noise(*self.B.shape)
        self.B_taps *= 0.1
        self.C_taps *= 0.1
        self.B_taps[:, PREVIOUS] = self.C_taps[:, CURRENT] = GAIN
        self.B_bias[:] = self.C_bias[:] = -(GAIN**2) / 2

    def make_pointer(self, lookahead: int) -> None:
        token = self._lanes.token
        heads = self._copy(token, 1)
        self.x_taps[token], self.x_bias[token] = 0, 0
        self.x_taps[token, CURRENT - lookahead] = 0.1  # smaller still, and so more linear
        self.out[token, token] = 0.8 * np.eye(width(token))
        self.z[token], self.z[token, IN_QUESTION] = 0, 0.3  # silent in a chunk
        self.dt[heads], self.dt[heads, IN_QUESTION] = 0, -3  # and deaf in a question
        self.A_log[heads], self.dt_bias[heads.stop :] = np.log(1e-4), -4

        # Some keys start as the bag, to be matched with the question's. The rest learn kinds.
        keys = min(width(self._lanes.bag), 2 * len(self.B) // 3)
        for part, taps in ((self.B, self.B_taps), (self.C, self.C_taps)):
            part[:keys] *= 0.1
            part[:keys, self._lanes.bag] += 0.7 * np.eye(keys, width(self._lanes.bag))
            taps *= 0.2
        self.B_taps[:keys, CURRENT if lookahead else PREVIOUS] = GAIN
        self.B_taps[keys:, CURRENT - lookahead // 2] = self.C_taps[:, CURRENT] = GAIN

    def _copy(self, lane: slice, gain: float) -> slice:
        """Make the first channels of x a linear copy of `lane`, and return their heads."""
        channels = slice(0, width(lane))
        heads = slice(0, math.ceil(width(lane) / self._sizes.head_dim))
        self._clear(channels)
        self.x[channels, lane] = gain * np.eye(width(lane))
        self.x_taps[channels, CURRENT] = GAIN
        self.x_bias[channels] = -(GAIN**2) / 2  # takes out the mean that SiLU adds
        self.D[heads] = 0
        return heads

    def _clear(self, channels: slice) -> None:
        """Leave them with nothing but an open gate."""
        for part in (self.z, self.x, self.x_taps, self.x_bias, self.out.T):
            part[channels] = 0
        self.z[channels, CONSTANT] = 0.4

    def _noise(self, rows: int, columns: int) -> NDArray[np.float64]:
        return self._rng.normal(0, columns**-0.5, (rows, columns))


def _inverse_softplus(value: float) -> float:
    return math.log(math.expm1(value))
