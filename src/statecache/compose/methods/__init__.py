"""The ways to compose states. Each is a module with a `METHOD`, named in `config.MethodName`."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Literal, NamedTuple

from statecache.arrays import Floats
from statecache.compose.sets import join
from statecache.compose.weights import Array, Weigh
from statecache.model.state import KVCache, Packed
from statecache.settings import TEXT_METHODS


class Method(NamedTuple):
    """A state is a sum with `weights`, or else what `pool` makes of the chunks' states."""

    weights: Weigh | None = None
    pool: Callable[[Sequence[Packed]], Floats] | None = None
    tails: Callable[[Array], Array] = lambda relevance: relevance  # the conv tails' weights
    attend: Callable[[KVCache, Sequence[Packed], Floats], KVCache] = join  # keys and values
    # The one kind of memory that it treats otherwise than the default does.
    differs_in: Literal["recurrent", "attended"] | None = "recurrent"

    @property
    def needs_host(self) -> bool:
        """An engine can add up and join by itself, wherever it keeps its states."""
        return self.pool is not None or self.attend is not join


def method_named(name: str) -> Method:
    """The baselines read text, and so have no weights and no pool."""
    if name in TEXT_METHODS:
        return Method(differs_in=None)
    return import_module(f"{__name__}.{name.replace('-', '_')}").METHOD


def state_weights(name: str, log_decay: Array, relevance: Array) -> Array:
    """Of a method that has weights."""
    weights = method_named(name).weights
    assert weights
    return weights(log_decay, relevance)


def tail_weights(name: str, relevance: Array) -> Array:
    return method_named(name).tails(relevance)
