"""A new model's layers, initialised by hand as a working retrieval circuit.

From a random initialisation a small Mamba-2 takes long to find any use for its state. Here

    layer 0          keeps a decaying bag of the rarer words, and flags when the question begins;
    layer 1          remembers the words that follow a question word;
    lookup layers    recall the token that followed this one before, as induction heads do;
    pointer layers   store each of a chunk's tokens under its context, and add to the question's
                     token subspace the sum of those tokens, each times its match.

Only pointer layers write to the token subspace, and never in a chunk. So what reaches the logits
is an exact sum of the chunk's embeddings, which decode/unmixing.py can take apart.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from statecache.arrays import Floats
from statecache.model.config import EMBEDDINGS, FINAL_NORM, Config
from statecache.model.weights import Weights
from statecache.train.recipe import MIN_D_MODEL, NewModel

# The residual stream's first coordinates. Those before CONSTANT are a token's seed.SHAPES.
QUESTION_WORD = 0
CONSTANT = 6  # the bias that in_proj lacks
RARITY = 7
IN_QUESTION = 8  # 0 until a question opens
FEATURES = 9
OPENING = -1  # and the last: set in the first token of the question's template alone

GAIN = 0.4  # so small a signal passes SiLU almost linearly
CURRENT, PREVIOUS = -1, -2  # taps of the convolution
LOOKAHEAD = 3  # tokens that a pointer's key sees beyond the token that it stores

Masks = dict[str, NDArray[np.bool_]]


@dataclass(frozen=True)
class Subspaces:
    """Of the residual stream: half holds the token, and half a bag of words and scratch space."""

    d_model: int

    @property
    def token(self) -> slice:
        return slice(0, self.d_model // 2)

    @property
    def meaning(self) -> slice:
        """The part of the token subspace after the features."""
        return slice(FEATURES, self.token.stop)

    @property
    def bag(self) -> slice:
        return slice(self.token.stop, self.token.stop + min(self.d_model // 3, width(self.meaning)))

    @property
    def scratch(self) -> slice:
        return slice(self.bag.stop, self.d_model)


def width(subspace: slice) -> int:
    return int(subspace.stop - subspace.start)


def initial_layers(config: Config, shape: NewModel, rng: Generator) -> dict[str, Floats]:
    """Every tensor but the embeddings."""
    layers = [_Layer(config, rng) for _ in range(config.layers)]
    for index, layer in enumerate(layers):
        if shape.pointer_layers:
            layer.out[Subspaces(config.d_model).token] = 0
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
        self._rng, self._subspaces = rng, Subspaces(config.d_model)
        d_model, d_inner, heads = config.d_model, sizes.d_inner, sizes.heads
        tensors = {
            "norm.weight": np.ones(d_model),
            "mixer.in_proj.weight": self._noise(d_inner + sizes.channels + heads, d_model) * 0.6,
            "mixer.conv1d.weight": rng.uniform(-0.5, 0.5, (sizes.channels, 1, sizes.d_conv)),
            "mixer.conv1d.bias": np.zeros(sizes.channels),
            "mixer.dt_bias": np.full(heads, math.log(math.expm1(0.1))),  # softplus gives 0.1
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

    def make_bag(self) -> None:
        subspaces, size = self._subspaces, width(self._subspaces.bag)
        heads = self._copy(slice(subspaces.meaning.start, subspaces.meaning.start + size), 0.75)
        self.out[subspaces.bag, :size] = 0.8 * np.eye(size)
        for part in (self.B, self.C, self.B_taps, self.C_taps):
            part *= 0.05
        self.B_bias[:] = self.C_bias[:] = 0.2  # constant B and C: every token matches
        self.dt_bias[:], self.dt_bias[heads] = -4, -3
        self.dt[heads], self.dt[heads, RARITY] = 0, 0.35  # a rare word keeps 85% of the bag
        self.A_log[heads.stop :] = np.log(np.geomspace(20, 0.01, self._sizes.heads - heads.stop))
        self.A_log[heads] = np.log(1.25)
        self.dt[:, OPENING] = 2  # a question starts from an empty bag

        # The last channel is 0 until a question opens, and then never decays.
        self.dt[-1], self.A_log[-1] = 0, np.log(0.01)
        self._clear(slice(-1, None))
        self.x[-1, OPENING], self.out[IN_QUESTION, -1] = 0.45, 10
        self.x_taps[-1, CURRENT] = 1

    def make_question_kind(self) -> None:
        size, keys = width(self._subspaces.scratch), len(self.B) // 4
        heads = self._copy(slice(0, size), 0)
        self.x[:size, self._subspaces.meaning] = self._noise(size, width(self._subspaces.meaning))
        self.out[self._subspaces.scratch, :size] = 0.5 * np.eye(size)
        self.B *= 0.3
        self.C *= 0.3
        self.B[:keys], self.B[:keys, QUESTION_WORD] = 0, 0.3
        self.B_taps[:keys] = 0, 0.4, 0.7, 0.7
        self.C_taps[:keys], self.C_bias[:keys] = 0, 0.2
        self.dt[heads], self.dt[heads, OPENING], self.A_log[heads] = 0, 10, np.log(0.3)
        self.dt_bias[heads.stop :] = -4
        self.A_log[heads.stop :] = np.log(np.geomspace(2, 30, self._sizes.heads - heads.stop))

    def make_lookup(self) -> None:
        token, scratch = self._subspaces.token, self._subspaces.scratch
        self.A_log[self._copy(token, 0.75)] = np.log(0.01)
        self.x[CONSTANT:FEATURES] = 0  # their sums would drown the rest
        self.out[scratch, token] = 0.4 * np.eye(width(scratch), width(token))
        self.B[:] = self.C[:] = self._noise(*self.B.shape)
        self.B_taps *= 0.1
        self.C_taps *= 0.1
        self.B_taps[:, PREVIOUS] = self.C_taps[:, CURRENT] = GAIN
        self.B_bias[:] = self.C_bias[:] = -(GAIN**2) / 2

    def make_pointer(self, lookahead: int) -> None:
        token = self._subspaces.token
        heads = self._copy(token, 1)
        self.x_taps[token], self.x_bias[token] = 0, 0
        self.x_taps[token, CURRENT - lookahead] = 0.1  # smaller still, and so more linear
        self.out[token, token] = 0.8 * np.eye(width(token))
        self.z[token], self.z[token, IN_QUESTION] = 0, 0.3  # no output in a chunk
        self.dt[heads], self.dt[heads, IN_QUESTION] = 0, -3  # and no input in a question
        self.A_log[heads], self.dt_bias[heads.stop :] = np.log(1e-4), -4

        # Some keys start as the bag, to be matched with the question's. The rest learn kinds.
        keys = min(width(self._subspaces.bag), 2 * len(self.B) // 3)
        for part, taps in ((self.B, self.B_taps), (self.C, self.C_taps)):
            part[:keys] *= 0.1
            part[:keys, self._subspaces.bag] += 0.7 * np.eye(keys, width(self._subspaces.bag))
            taps *= 0.2
        self.B_taps[:keys, CURRENT if lookahead else PREVIOUS] = GAIN
        self.B_taps[keys:, CURRENT - lookahead // 2] = self.C_taps[:, CURRENT] = GAIN

    def _copy(self, subspace: slice, gain: float) -> slice:
        """Make the first channels of x a linear copy of `subspace`, and return their heads."""
        channels = slice(0, width(subspace))
        heads = slice(0, math.ceil(width(subspace) / self._sizes.head_dim))
        self._clear(channels)
        self.x[channels, subspace] = gain * np.eye(width(subspace))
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


def frozen_entries(weights: Weights) -> Masks:
    """By tensor, the entries that training must not move. Empty without pointer layers.

    Gradient noise would soon bend the exact path from a chunk's embeddings to the logits, so
    pointer layers learn only their keys and queries.
    """
    config, subspaces = weights.config, Subspaces(weights.config.d_model)
    layers, token = [f"backbone.layers.{index}." for index in range(config.layers)], subspaces.token

    def writes_tokens(layer: str) -> bool:
        return bool(weights[f"{layer}mixer.out_proj.weight"][subspaces.meaning].any())

    if not config.is_plain_mamba2 or config.d_model < MIN_D_MODEL or writes_tokens(layers[0]):
        return {}
    shapes, frozen, sizes = config.tensor_shapes(), Masks(), config.mamba2

    def freeze(name: str, *indices: int | slice | tuple[slice, slice]) -> None:
        mask = frozen.setdefault(name, np.zeros(shapes[name], bool))
        for index in indices:
            mask[index] = True

    freeze(EMBEDDINGS, slice(None))
    freeze(FINAL_NORM, token)

    last = sizes.d_inner - 1  # the channel that flags when the question begins
    freeze(f"{layers[0]}mixer.in_proj.weight", last, sizes.d_inner + last, -1)
    freeze(f"{layers[0]}mixer.conv1d.weight", last)
    freeze(f"{layers[0]}mixer.conv1d.bias", last)
    freeze(f"{layers[0]}mixer.A_log", -1)

    heads = slice(0, math.ceil(token.stop / sizes.head_dim))
    x_rows = _shifted(token, sizes.d_inner)
    dt_rows = _shifted(heads, sizes.d_inner + sizes.channels)
    for layer in layers:
        freeze(f"{layer}mixer.out_proj.weight", token)
        if not writes_tokens(layer):
            continue
        freeze(f"{layer}mixer.in_proj.weight", token, x_rows, dt_rows)
        freeze(f"{layer}mixer.out_proj.weight", (slice(None), token))
        for name in ("norm.weight", "mixer.conv1d.weight", "mixer.conv1d.bias"):
            freeze(layer + name, token)
        freeze(f"{layer}mixer.norm.weight", token)
        for name in ("mixer.D", "mixer.A_log", "mixer.dt_bias"):
            freeze(layer + name, heads)
    return frozen


def _shifted(rows: slice, by: int) -> slice:
    return slice(rows.start + by, rows.stop + by)
