"""What a model remembers of the tokens it has read."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from statecache.model.config import Mamba2Config

Floats = NDArray[np.float32]
Array = TypeVar("Array")


class Recurrent(NamedTuple, Generic[Array]):
    """The memory of Mamba-2 layers, as numpy arrays or torch tensors.

    Reading a chunk maps a head's state S to a·S + H, so a chunk is described by where it leaves
    the state and by its decay a. The leading axes say whose memory this is: (layers) for one
    sequence, (batch) for one layer, (batch, layers) for both.
    """

    ssm: Array  # (..., heads, head_dim, d_state)
    conv: Array  # (..., channels, d_conv - 1): the convolution's last inputs, newest last
    log_decay: Array  # (..., heads): log a, over the tokens of the latest read alone


# One sequence's memory in every layer, in float32: what engines, codecs and composition exchange.
State = Recurrent[Floats]


def state_shapes(config: Mamba2Config) -> Recurrent[tuple[int, ...]]:
    return Recurrent(
        ssm=(config.layers, config.heads, config.head_dim, config.d_state),
        conv=(config.layers, config.channels, config.d_conv - 1),
        log_decay=(config.layers, config.heads),
    )


def zero_state(config: Mamba2Config) -> State:
    return Recurrent(*(np.zeros(shape, np.float32) for shape in state_shapes(config)))
