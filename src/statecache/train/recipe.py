"""A training recipe, as its TOML file spells it. docs/training.md explains each key."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from statecache.config import check_settings, read_toml
from statecache.errors import UsageError

Count = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Amount = Annotated[float, Meta(ge=0)]


class _Table(msgspec.Struct, forbid_unknown_fields=True):
    pass


class NewModel(_Table):
    d_model: Count
    layers: Count
    head_dim: Count
    d_state: Count
    vocab_size: Annotated[int, Meta(ge=257)]
    groups: Count = 1
    lookup_layers: list[Count] = []
    embeddings_from: str | None = None

    def __post_init__(self) -> None:
        if 2 * self.d_model % (self.head_dim * self.groups):
            raise ValueError("head_dim times groups must divide twice d_model")
        if any(layer >= self.layers for layer in self.lookup_layers):
            raise ValueError("lookup_layers names a layer past the last")


class Source(_Table):
    files: str
    weight: Annotated[float, Meta(gt=0)] = 1.0
    disguise: Share = 0.0
    validation_share: Annotated[float, Meta(ge=0, lt=1)] = 0.0


class Batches(_Table):
    chunks: Count = 12
    questions_per_chunk: Count = 4
    question_tokens: Annotated[int, Meta(ge=8)] = 48
    pool_sizes: Annotated[tuple[Count, ...], Meta(min_length=1)] = (1, 2, 3, 4)
    compose: Literal["picaso-r", "picaso-s", "caso", "soup", "sum"] = "picaso-r"
    reword: Share = 0.0
    unanswerable: Share = 0.0

    def __post_init__(self) -> None:
        if any(self.chunks % size for size in self.pool_sizes):
            raise ValueError("each of pool_sizes must divide chunks")


class Optimiser(_Table):
    matrix_rate: Amount = 0.002
    embedding_rate: Amount = 0.0002
    vector_rate: Amount = 0.0002
    weight_decay: Amount = 0.0
    warmup_steps: Natural = 20
    cooldown_share: Share = 0.5


class Recipe(_Table):
    steps: Natural
    sources: Annotated[list[Source], Meta(min_length=1)]
    model: str | None = None
    new_model: NewModel | None = None
    settings: dict[str, Any] = {}
    batches: Batches = msgspec.field(default_factory=Batches)
    optimiser: Optimiser = msgspec.field(default_factory=Optimiser)
    language_loss: Amount = 0.0
    validate_every: Count = 500
    checkpoint_every: Count = 100
    compile: bool = False
    seed: Natural = 0

    def __post_init__(self) -> None:
        if self.model is None and self.new_model is None:
            raise ValueError("it needs `model` (or --model), or a [new_model] table")


def read_recipe(path: Path, overrides: Mapping[str, Any]) -> Recipe:
    """`overrides` has dotted keys, such as `optimiser.matrix_rate` or `sources.0.weight`."""
    raw = read_toml(path)
    for key, value in overrides.items():
        *parents, name = key.split(".")
        table: Any = raw
        try:
            for parent in parents:
                table = table[int(parent)] if parent.isdigit() else table.setdefault(parent, {})
            table[name] = value
        except (LookupError, TypeError, AttributeError) as error:
            raise UsageError(f"--set {key} names no table of {path}: check the key") from error
    try:
        recipe = msgspec.convert(raw, Recipe)
    except msgspec.ValidationError as error:
        raise UsageError(f"mend the recipe {path}: {error}") from error
    return msgspec.structs.replace(recipe, settings=check_settings(recipe.settings, str(path)))
