"""A new model whose layers begin as a working retrieval circuit.

From an ordinary initialisation a small Mamba-2 takes long to find any use for its state. Here
layer 0 starts by giving each token a fading bag of the words before it, and the look-up layers
start as induction heads over those bags: they return what followed similar words in the chunk.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.random import Generator

from statecache.config import Values
from statecache.model.config import Mamba2Config
from statecache.model.folder import write_model
from statecache.model.state import Floats
from statecache.model.tokenizer import TOKENIZER_FILE
from statecache.train.recipe import NewModel
from statecache.train.sources import LoadedSource
from statecache.train.vocabulary import borrowed_meanings, initial_embeddings, train_tokenizer

TOKENIZER_RECORDS = 20_000  # from each source
CONSTANT = 4.0  # every embedding's last coordinate: the bias that in_proj lacks
CURRENT, PREVIOUS = -1, -2  # taps of the convolution

Layer = dict[str, Floats]


def write_seed(
    folder: Path, shape: NewModel, sources: Sequence[LoadedSource], settings: Values, seed: int
) -> None:
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    records = [record for source in sources for record in source.sample(TOKENIZER_RECORDS)]
    texts = [passage.text for record in records for passage in record.passages]
    texts += [asked.question for record in records for asked in record.questions[:2]]
    tokenizer = train_tokenizer(texts, shape.vocab_size, folder / TOKENIZER_FILE)
    config = Mamba2Config(
        shape.d_model,
        shape.layers,
        2 * shape.d_model // shape.head_dim,
        shape.head_dim,
        shape.d_state,
        shape.vocab_size,
        shape.groups,
    )
    meanings = np.zeros((0, 0), np.float32)
    if shape.embeddings_from:
        meanings = borrowed_meanings(tokenizer, shape.embeddings_from, config.d_model - 1)
    tensors = seed_tensors(config, meanings, shape.lookup_layers, rng)
    halved = {name: tensor.astype(np.float16) for name, tensor in tensors.items()}
    write_model(folder, config, halved, tokenizer, settings)


def seed_tensors(
    config: Mamba2Config, meanings: Floats, lookup_layers: Sequence[int], rng: Generator
) -> dict[str, Floats]:
    embeddings = initial_embeddings(meanings, (config.vocab_size, config.d_model), rng)
    embeddings[:, -1] = CONSTANT
    tensors = {
        "backbone.embeddings.weight": embeddings,
        "backbone.norm_f.weight": np.full(config.d_model, config.d_model**-0.5, np.float32),
    }
    for index in range(config.layers):
        layer = _ordinary_layer(config, rng)
        if index == 0:
            _make_bag_of_words(layer, config, rng)
        elif index in lookup_layers:
            _make_lookup(layer, config, rng)
        tensors |= {f"backbone.layers.{index}.{name}": tensor for name, tensor in layer.items()}
    return tensors


def _ordinary_layer(config: Mamba2Config, rng: Generator) -> Layer:
    """mamba-ssm's ranges, with a quiet output so as not to drown the circuit."""
    d_model, d_inner, heads = config.d_model, config.d_inner, config.heads
    in_proj = rng.normal(0, 0.6 / d_model**0.5, (d_inner + config.channels + heads, d_model))
    layer = {
        "norm.weight": np.ones(d_model),
        "mixer.in_proj.weight": in_proj,
        "mixer.conv1d.weight": rng.uniform(-0.5, 0.5, (config.channels, 1, config.d_conv)),
        "mixer.conv1d.bias": np.zeros(config.channels),
        "mixer.dt_bias": _inverse_softplus(np.exp(rng.uniform(np.log(1e-3), np.log(0.1), heads))),
        "mixer.A_log": np.log(rng.uniform(1, 16, heads)),
        "mixer.D": np.ones(heads),
        "mixer.norm.weight": np.ones(d_inner),
        "mixer.out_proj.weight": rng.normal(0, 0.05 / d_inner**0.5, (d_model, d_inner)),
    }
    return {name: np.asarray(tensor, np.float32) for name, tensor in layer.items()}


def _make_bag_of_words(layer: Layer, config: Mamba2Config, rng: Generator) -> None:
    # The bag is turned by a random rotation, so that it is not mistaken for the token itself.
    turn = _rotation(config.d_model - 1, rng)
    _pass_residual_through_state(layer, config, 0.8 * turn, decay=0.86, rng=rng)
    layer["mixer.conv1d.weight"][: config.d_inner, 0, PREVIOUS] = 1
    layer["mixer.conv1d.bias"][config.d_inner :] = 1  # constant B and C: every token matches


def _make_lookup(layer: Layer, config: Mamba2Config, rng: Generator) -> None:
    width, d_inner, keys = config.d_model - 1, config.d_inner, config.groups * config.d_state
    _pass_residual_through_state(
        layer, config, 0.3 * np.eye(width, dtype=np.float32), decay=0.9998, rng=rng
    )
    key_map = 0.4 * _rotation(max(width, keys), rng)[:keys, :width]
    layer["mixer.in_proj.weight"][2 * d_inner : 2 * (d_inner + keys), :-1] = np.tile(
        key_map, (2, 1)
    )
    conv = layer["mixer.conv1d.weight"][:, 0]
    conv[:d_inner, CURRENT] = 1  # a token is stored
    conv[d_inner : d_inner + keys, PREVIOUS] = 1  # under what came before it (B)
    conv[d_inner + keys :, CURRENT] = 1  # and found by what has just been read (C)


def _pass_residual_through_state(
    layer: Layer, config: Mamba2Config, output_map: Floats, decay: float, rng: Generator
) -> None:
    """Make x a copy of the residual h, and the layer's output `output_map` of what is recalled.

    x is the pair (Qh, -Qh), which passes SiLU linearly, as silu(u) - silu(-u) = u.
    """
    d_inner, dt = config.d_inner, 0.1
    rotation = _rotation(config.d_model, rng)[:, :-1]
    pairs = np.stack([rotation, -rotation], 1).reshape(d_inner, -1)
    in_proj = layer["mixer.in_proj.weight"]
    in_proj *= 0.05
    in_proj[:d_inner, -1] = 2 / CONSTANT  # holds the gates open
    in_proj[d_inner : 2 * d_inner, :-1] = pairs
    layer["mixer.conv1d.weight"] *= 0.05
    layer["mixer.dt_bias"][:] = _inverse_softplus(np.array(dt))
    layer["mixer.A_log"][:] = np.log(-np.log(decay) / dt)
    layer["mixer.D"][:] = 0
    layer["mixer.out_proj.weight"][:-1] = output_map @ pairs.T / 2**0.5


def _rotation(size: int, rng: Generator) -> Floats:
    return np.linalg.qr(rng.standard_normal((size, size)))[0].astype(np.float32)


def _inverse_softplus(value: Floats) -> Floats:
    return np.log(np.expm1(value))
