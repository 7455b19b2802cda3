"""What the torch model takes and gives beside tokens. The first axis of all is the batch."""

from typing import NamedTuple

from torch import Tensor

from statecache.model.state import Recurrent


class Keys(NamedTuple):
    """A batch's `KVCache`s, each with its segments joined and padded."""

    keys: Tensor  # (batch, layers, kv_heads, tokens, head_dim)
    values: Tensor
    # (batch, layers, kv_heads, the first tokens): added for those that heads see differently
    head_bias: Tensor
    bias: Tensor  # (batch, tokens); minus infinity pads
    position: Tensor  # (batch,), of the next token


class Memory(NamedTuple):
    """A kind is None in a model without such layers."""

    recurrent: Recurrent[Tensor] | None
    attended: Keys | None = None

    @property
    def states(self) -> Recurrent[Tensor]:
        """For a caller that knows there are recurrent layers."""
        assert self.recurrent
        return self.recurrent

    def repeated(self, batch: int) -> "Memory":
        """Views of a batch of one."""
        recurrent, attended = (
            kind and [part.expand(batch, *part.shape[1:]) for part in kind] for kind in self
        )
        return Memory(
            Recurrent(*recurrent) if recurrent else None, Keys(*attended) if attended else None
        )

    def cloned(self) -> "Memory":
        """Only recurrent states are ever overwritten, so keys and values are shared."""
        clones = [part.clone() for part in self.recurrent or ()]
        return self._replace(recurrent=Recurrent(*clones) if clones else None)


class Arrangement(NamedTuple):
    """How attention layers see the tokens of one read, if not each after the last."""

    positions: Tensor  # (batch, length)
    visible: Tensor  # (batch, length, length): whether the token of a row sees that of a column


class Frame(NamedTuple):
    """What every block is told of one read. The last two are None without attention layers."""

    lengths: Tensor  # (batch,): beyond them, rows are padding
    rotary: tuple[Tensor, Tensor] | None = None  # cosines and sines, (batch, 1, length, head_dim)
    bias: Tensor | None = None  # (batch, 1, length, earlier tokens + length)
