"""What a model remembers of the tokens it has read. Each kind of layer has its kind of memory."""

import sys
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from statecache.arrays import Floats
from statecache.errors import UsageError
from statecache.model.config import Config
from statecache.model.layers import Shape

Array = TypeVar("Array")

MIN_COUNT = 1e-6  # a column of a reader's state with less is empty

# Arrays by name. Where `<part>_scale` stands beside a part, its values are their product.
Packed = Mapping[str, NDArray[Any]]


class Recurrent(NamedTuple, Generic[Array]):
    """The memory of Mamba layers, as numpy arrays or torch tensors.

    Reading a chunk maps a head's state S to a·S + H, so a chunk is described by where it leaves
    the state and by its decay a. The leading axes say whose memory this is: (layers) for one
    sequence, (batch) for one layer, (batch, layers) for both.
    """

    ssm: Array  # (..., heads, head_dim, d_state)
    conv: Array  # (..., channels, d_conv - 1): the convolution's last inputs, newest last
    # (..., decays): log a, over the tokens of the latest read alone. There is one for each head,
    # or in Mamba-1 for each value of `ssm`.
    log_decay: Array


class KVSegment(NamedTuple):
    """What attention layers keep of some consecutive tokens. It never changes, so it is shared."""

    parts: Packed  # `keys`, already rotated, and `values`: (layers, kv_heads, tokens, head_dim)
    bias: float | Floats = 0.0  # added to its tokens' scores; or for each, (heads, tokens)
    # If only some heads see it, their numbers through all the layers. Its shape is then
    # (1, heads, tokens, head_dim).
    heads: tuple[int, ...] | None = None

    @property
    def tokens(self) -> int:
        return int(self.parts["keys"].shape[-2])

    def stored(self, part: str) -> tuple[NDArray[Any], Floats]:
        """Its keys or values as they lie, and a scale for each head and channel."""
        values, scale = self.parts[part], self.parts.get(f"{part}_scale", 1)
        return values, np.ones_like(values[..., :1, :], np.float32) * scale


class KVCache(NamedTuple):
    """The memory of attention layers. The order of its segments means nothing."""

    runs: tuple[KVSegment, ...] = ()  # the last is that of the latest read
    position: int = 0  # of the next token

    @property
    def tokens(self) -> int:
        return sum(segment.tokens for segment in self.runs)


class State(NamedTuple):
    """One sequence's memory in every layer: what engines, codecs and composition exchange."""

    recurrent: Recurrent[Floats] | None  # None in a model without such layers
    attended: KVCache = KVCache()


def recurrent_shapes(config: Config) -> Recurrent[Shape]:
    if (hybrid := config.hybrid) and config.attention:  # compose/head_states.py; no convolution
        heads, rows = len(hybrid.state_heads), config.attention.head_dim + 1
        return Recurrent((1, heads, rows, hybrid.d_state), (1, 0, 0), (1, heads))
    assert config.recurrent
    layers = len(config.recurrent_layers)
    return Recurrent(*((layers, *shape) for shape in config.recurrent.memory_shapes))


def kv_shape(config: Config, tokens: int) -> Shape:
    """Of the keys of a KV segment, and of its values."""
    attention = config.attention
    assert attention
    if config.hybrid:
        return 1, len(config.hybrid.kv_heads), tokens, attention.head_dim
    return len(config.attention_layers), *attention.kv_shape(tokens)


def zero_state(config: Config, tokens: int = 0) -> State:
    """With `tokens`, as large as a state after reading so many."""
    state = State(None)
    if config.has_states:
        state = State(Recurrent(*(np.zeros(it, np.float32) for it in recurrent_shapes(config))))
    if config.attention and tokens:
        zeros = np.zeros(kv_shape(config, tokens), np.float32)
        return state._replace(
            attended=KVCache((KVSegment({"keys": zeros, "values": zeros}),), tokens)
        )
    return state


def weighted(values: Any, weights: Any) -> Any:
    """`values` times weights of their leading axes, or times weights like their `log_decay`."""
    return (values.reshape(*weights.shape, -1) * weights[..., None]).reshape(values.shape)


def positions_left(config: Config, tokens: int) -> int:
    return config.attention.max_positions - tokens if config.attention else sys.maxsize


def require_room(
    config: Config, tokens: int, remedy: str = "lower -k, or shorten the text"
) -> None:
    """Attention layers were trained on so many tokens at most, and their memory grows with each."""
    if config.attention and tokens > (limit := config.attention.max_positions):
        raise UsageError(f"{tokens:,} tokens are past the model's {limit:,} positions: {remedy}")
