"""A training recipe, as its TOML file spells it. docs/training.md explains each key."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from statecache.errors import UsageError
from statecache.settings import Overrides, Settings, Values, check_settings, read_toml
from statecache.train.lanes import LEAST_D_MODEL

Positive = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Amount = Annotated[float, Meta(ge=0, le=1e12)]
Weight = Annotated[float, Meta(gt=0, le=1e12)]
PoolSizes = Annotated[tuple[Annotated[int, Meta(ge=1, le=1024)], ...], Meta(min_length=1)]


class _Table(msgspec.Struct, forbid_unknown_fields=True):
    pass


class NewModel(_Table):
    d_model: Annotated[int, Meta(ge=LEAST_D_MODEL)]
    layers: Positive
    head_dim: Positive
    d_state: Positive
    vocab_size: Annotated[int, Meta(ge=257)]
    groups: Positive = 1
    expand: Positive = 2
    lookup_layers: list[Positive] = []
    pointer_layers: list[Positive] = []
    embeddings_from: str | None = None

    def __post_init__(self) -> None:
        if self.expand * self.d_model % (self.head_dim * self.groups):
            raise ValueError("head_dim times groups must divide expand times d_model")
        if self.pointer_layers and min(self.pointer_layers) < 2:
            raise ValueError("pointer_layers must come after layers 0 and 1")
        if any(layer >= self.layers for layer in self.lookup_layers + self.pointer_layers):
            raise ValueError("lookup_layers or pointer_layers names a layer past the last")


class Source(_Table):
    files: str | None = None
    documents: str | None = None
    store: str | None = None
    task: Literal["questions", "labelled", "continuation"] = "questions"
    neighbours: Literal["adjacent", "retrieved"] = "adjacent"
    weight: Amount = 1.0
    restyle: Share = 0.0
    disguise: Share = 0.0
    validation_share: Annotated[float, Meta(ge=0, lt=1)] = 0.0

    def __post_init__(self) -> None:
        if sum(map(bool, (self.files, self.documents, self.store))) != 1:
            raise ValueError("a source needs exactly one of files, documents and store")

    def kept(self, rows: int) -> int:
        """How many of the first are trained on. The rest are held out."""
        return rows - int(rows * self.validation_share)


class Batches(_Table):
    chunks: Positive = 12
    questions: Positive = 48
    question_tokens: Annotated[int, Meta(ge=8)] = 48
    neighbourhood: Positive = 32
    pool_sizes: PoolSizes = (1, 2, 3, 5)
    negatives: Literal["retrieved", "random"] = "retrieved"
    gammas: tuple[Amount, ...] = ()
    unanswerable: Share = 0.0
    conflicting: Count = 0
    perturbed: Count = 0
    reword: Share = 0.0
    casual: Share = 0.0
    made_weight: Weight = 1.0


class Phase(_Table):
    start: Share
    pool_sizes: PoolSizes | None = None
    weights: tuple[Amount, ...] | None = None
    made_weight: Weight | None = None


class Mix(NamedTuple):
    """What phases may change."""

    pool_sizes: tuple[int, ...]
    weights: tuple[float, ...]
    made_weight: float


class Lora(_Table):
    rank: Positive = 16
    alpha: Amount = 32.0


class Weighers(_Table):
    kinds: tuple[Literal["static", "router"], ...] = ()
    gold_loss: Amount = 0.0
    least_pool: Annotated[int, Meta(ge=2)] = 2


class Optimiser(_Table):
    matrices: Literal["muon", "adamw"] = "muon"
    matrix_rate: Amount = 0.002
    embedding_rate: Amount = 0.0002
    vector_rate: Amount = 0.0002
    weigher_rate: Amount = 0.002
    weight_decay: Amount = 0.0
    warmup_steps: Count = 20
    cooldown_share: Share = 0.5


class Recipe(_Table):
    steps: Count
    sources: Annotated[list[Source], Meta(min_length=1)]
    model: str | None = None
    new_model: NewModel | None = None
    objective: Literal["bptc", "bp2c", "concat", "choice"] = "bptc"
    tune: Literal["full", "lora", "weighers"] = "full"
    language_loss: Amount = 0.0
    span_loss: Share = 0.0
    accumulate: Positive = 1
    chunks_at_once: Positive | None = None
    settings: dict[str, Any] = {}
    batches: Batches = msgspec.field(default_factory=Batches)
    phases: list[Phase] = []
    lora: Lora = msgspec.field(default_factory=Lora)
    weighers: Weighers = msgspec.field(default_factory=Weighers)
    optimiser: Optimiser = msgspec.field(default_factory=Optimiser)
    validate_every: Positive = 500
    checkpoint_every: Positive = 100
    compile: bool = False
    seed: Count = 0

    def __post_init__(self) -> None:
        if self.model is None and self.new_model is None:
            raise ValueError("it needs `model` (or --model), or a [new_model] table")
        is_pointing = self.model is None and self.new_model and self.new_model.pointer_layers
        if is_pointing and self.optimiser.embedding_rate:
            raise ValueError("pointer_layers are wired to their embeddings: set embedding_rate = 0")
        if self.objective == "choice":
            self._check_choice()
        if self.tune == "weighers" and not self.weighers.kinds:
            raise ValueError('tune = "weighers" needs weighers.kinds')
        if self.objective == "concat" and self.weighers.kinds:
            raise ValueError("concat has no weights for a weigher to learn")
        if self.language_loss and (self.objective != "bptc" or self.tune == "weighers"):
            raise ValueError("language_loss needs bptc, and a model that is not frozen")
        starts = [phase.start for phase in self.phases]
        if starts != sorted(starts):
            raise ValueError("phases must be in the order of their start")
        for weights in (self._own_weights, *(phase.weights for phase in self.phases)):
            if weights is not None and (len(weights) != len(self.sources) or not any(weights)):
                raise ValueError("each source needs a weight, and not all can be 0")

    def _check_choice(self) -> None:
        if self.model is None or not all(source.files for source in self.sources):
            raise ValueError('objective = "choice" needs `model`, and `files` in every source')
        if self.weighers.kinds or self.span_loss or self.chunks_at_once:
            raise ValueError(
                'objective = "choice" has no chunks: leave out weighers, span_loss, chunks_at_once'
            )

    def settings_for(self, base: Values) -> Settings:
        """The recipe's own outrank those of the model that it starts from."""
        return Overrides().resolve(self.settings, base)

    def mix_at(self, step: int) -> Mix:
        mix = Mix(self.batches.pool_sizes, self._own_weights, self.batches.made_weight)
        for phase in self.phases:
            if step >= phase.start * self.steps:
                mix = Mix(*(getattr(phase, key) or kept for key, kept in mix._asdict().items()))
        return mix

    @property
    def learns_to_read(self) -> bool:
        """Whether gradients reach the reading of the chunks."""
        return self.objective != "bp2c" and self.tune != "weighers"

    @property
    def largest_pool(self) -> int:
        later = (size for phase in self.phases for size in phase.pool_sizes or ())
        return max([*self.batches.pool_sizes, *later])

    @property
    def _own_weights(self) -> tuple[float, ...]:
        return tuple(source.weight for source in self.sources)


class ReaderSource(_Table):
    """Questions, and the documents that are searched for them."""

    manuals: str | None = None  # folders, each with docs/ and questions.jsonl
    files: str | None = None  # of a public data set
    form: Literal["span", "passage"] = "span"  # of the answers in `files`, unless yes or no
    limit: Positive | None = None  # of the manuals, or of the documents in `files`
    weight: Amount = 1.0  # its share of the steps
    questions: Positive = 8  # in a batch
    quotations: Count = 2  # for each question: its evidence, and then wrong sentences to check

    def __post_init__(self) -> None:
        if bool(self.manuals) == bool(self.files):
            raise ValueError("a source needs either manuals or files")


class Conversion(_Table):
    """The first stage, which settles what a reader stores."""

    steps: Positive
    sources: Annotated[list[ReaderSource], Meta(min_length=1)]
    kv_heads: Positive
    d_state: Count = 16  # with 0 the other heads keep nothing
    rank: Positive = 24
    pool_sizes: PoolSizes = (3,)


class ReaderRecipe(_Table):
    objective: Literal["reader"]
    model: str
    steps: Count
    sources: Annotated[list[ReaderSource], Meta(min_length=1)]
    held_out: tuple[str, ...] = ()  # names of manuals, for validation and calibration
    conversion: Conversion | None = None  # needed unless `model` is a reader already
    pool_sizes: PoolSizes = (3, 5, 8)
    without_gold: Share = 0.1
    accumulate: Positive = 2
    settings: dict[str, Any] = {}
    optimiser: Optimiser = msgspec.field(default_factory=Optimiser)
    validate_every: Positive = 500
    checkpoint_every: Positive = 100
    seed: Count = 0


def read_recipe(path: Path, overrides: Mapping[str, Any]) -> Recipe | ReaderRecipe:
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
    recipe: Recipe | ReaderRecipe
    try:
        is_reader = raw.get("objective") == "reader"
        recipe = msgspec.convert(raw, ReaderRecipe) if is_reader else msgspec.convert(raw, Recipe)
    except msgspec.ValidationError as error:
        raise UsageError(f"mend the recipe {path}: {error}") from error
    return msgspec.structs.replace(recipe, settings=check_settings(recipe.settings, str(path)))
