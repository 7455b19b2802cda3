"""A training recipe, as its TOML file spells it. It is checked without importing torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta

from statecache.errors import UsageError
from statecache.settings import Settings, Values
from statecache.settings.overrides import Overrides, check_settings, read_toml

MIN_D_MODEL = 32  # the subspaces of builtin/layers.py need this many coordinates

Row = TypeVar("Row")
Positive = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Amount = Annotated[float, Meta(ge=0, le=1e12)]
Weight = Annotated[float, Meta(gt=0, le=1e12)]
PoolSizes = Annotated[tuple[Annotated[int, Meta(ge=1, le=1024)], ...], Meta(min_length=1)]


class _Table(msgspec.Struct, forbid_unknown_fields=True):
    pass


class NewModel(_Table):
    d_model: Annotated[int, Meta(ge=MIN_D_MODEL)]  # width of the residual stream
    layers: Positive  # Mamba-2 blocks
    head_dim: Positive  # channels in a head
    d_state: Positive  # state size of each channel
    vocab_size: Annotated[int, Meta(ge=257)]  # of a tokenizer trained on the sources
    groups: Positive = 1  # of heads that share B and C
    expand: Positive = 2  # inner width, as a multiple of d_model
    lookup_layers: list[Positive] = []  # layers that start as induction heads
    pointer_layers: list[Positive] = []  # layers that score a chunk's tokens, for unmixing
    embeddings_from: str | None = None  # a BERT whose word embeddings initialise the new ones

    def __post_init__(self) -> None:
        if self.expand * self.d_model % (self.head_dim * self.groups):
            raise ValueError("head_dim times groups must divide expand times d_model")
        if self.pointer_layers and min(self.pointer_layers) < 2:
            raise ValueError("pointer_layers must come after layers 0 and 1")
        if any(layer >= self.layers for layer in self.lookup_layers + self.pointer_layers):
            raise ValueError("lookup_layers or pointer_layers names a layer past the last")


class Source(_Table):
    files: str | None = None  # a glob of data set files under --data
    documents: str | None = None  # or a file or folder, whose prose is read as by `encode`
    store: str | None = None  # or a store
    # `questions` fills up the labelled ones with synthetic ones, and `labelled` does not.
    # `continuation` is PICASO's task: a chunk's first half is the prompt, its second the target.
    task: Literal["questions", "labelled", "continuation"] = "questions"
    neighbours: Literal["adjacent", "retrieved"] = "adjacent"  # rows in order, or BM25's matches
    weight: Amount = 1.0  # its share of the neighbourhoods
    restyle: Share = 0.0  # share of passages given headings, lists, emphasis or hard wraps
    disguise: Share = 0.0  # up to this share of words is swapped, in chunks and questions alike
    validation_share: Annotated[float, Meta(ge=0, lt=1)] = 0.0  # the tail that is held out

    def __post_init__(self) -> None:
        if sum(map(bool, (self.files, self.documents, self.store))) != 1:
            raise ValueError("a source needs exactly one of files, documents and store")

    def split(self, rows: list[Row]) -> tuple[list[Row], list[Row]]:
        """The rows to train on, and the tail that is held out."""
        kept = len(rows) - int(len(rows) * self.validation_share)
        return rows[:kept], rows[kept:]


class Batches(_Table):
    chunks: Positive = 12  # in a batch, which grows if a pool needs more
    questions: Positive = 48  # in a batch
    question_tokens: Annotated[int, Meta(ge=8)] = 48  # at most, with the answer
    neighbourhood: Positive = 32  # chunks drawn from one place in a source
    pool_sizes: PoolSizes = (1, 2, 3, 5)  # chunks composed for a question; one is drawn per batch
    negatives: Literal["retrieved", "random"] = "retrieved"  # what fills a pool besides gold
    gammas: tuple[Amount, ...] = ()  # relevance sharpness, drawn per question; else the model's
    unanswerable: Share = 0.0  # share of questions that lose their gold chunks and their answer
    conflicting: Count = 0  # distractors in a batch: a gold chunk with another answer, ranked lower
    perturbed: Count = 0  # hard negatives in a batch: the same, with the question's words swapped
    reword: Share = 0.0  # share of a synthetic question's words swapped for similar ones
    casual: Share = 0.0  # share of questions in lower case, with no question mark
    made_weight: Weight = 1.0  # of a synthetic question's loss, against a labelled one's


class Phase(_Table):
    start: Share  # the share of the steps after which it applies
    pool_sizes: PoolSizes | None = None  # replaces batches.pool_sizes
    weights: tuple[Amount, ...] | None = None  # replaces each source's weight
    made_weight: Weight | None = None  # replaces batches.made_weight


class Mix(NamedTuple):
    """What phases may change."""

    pool_sizes: tuple[int, ...]
    weights: tuple[float, ...]
    made_weight: float


class Lora(_Table):
    rank: Positive = 16  # of the update to every linear map in the blocks
    alpha: Amount = 32.0  # the update is scaled by alpha / rank


class Weighers(_Table):
    kinds: tuple[Literal["static", "router"], ...] = ()  # which to train
    gold_loss: Amount = 0.0  # weight of the cross-entropy of relevance against the gold chunks
    least_pool: Annotated[int, Meta(ge=2)] = 2  # that loss is taken only on pools this large


class Optimiser(_Table):
    matrices: Literal["muon", "adamw"] = "muon"  # for projections and LoRA; the rest takes AdamW
    matrix_rate: Amount = 0.002  # learning rate of those matrices
    embedding_rate: Amount = 0.0002  # 0 freezes the embeddings
    vector_rate: Amount = 0.0002  # of norms, biases, convolutions and all else
    weigher_rate: Amount = 0.002  # of the router and the static weigher
    weight_decay: Amount = 0.0  # of the matrices
    warmup_steps: Count = 20  # over which the rates rise linearly
    cooldown_share: Share = 0.5  # of the steps, over which the rates fall linearly to zero


class Recipe(_Table):
    steps: Count  # of the optimiser
    sources: Annotated[list[Source], Meta(min_length=1)]  # the training data
    model: str | None = None  # where to start; --model overrides it
    new_model: NewModel | None = None  # the shape of a new Mamba-2, if there is no `model`
    # Gradients go through the composition into the chunks (bptc), or stop at the composed state
    # (bp2c). concat reads each pool as text, and choice is Set-LLM.
    objective: Literal["bptc", "bp2c", "concat", "choice"] = "bptc"
    tune: Literal["full", "lora", "weighers"] = "full"  # which parameters are trained
    language_loss: Amount = 0.0  # weight of a next-token loss on chunks without questions
    span_loss: Share = 0.0  # share of the loss taken among the tokens that could be quoted next
    accumulate: Positive = 1  # batches in a step
    chunks_at_once: Positive | None = None  # activation checkpointing: encode this many at a time
    settings: dict[str, Any] = {}  # the model's own settings, saved beside it
    batches: Batches = msgspec.field(default_factory=Batches)  # their size, pools and augmentation
    phases: list[Phase] = []  # a curriculum
    lora: Lora = msgspec.field(default_factory=Lora)  # for tune = "lora"
    weighers: Weighers = msgspec.field(default_factory=Weighers)  # learned relevance
    optimiser: Optimiser = msgspec.field(default_factory=Optimiser)  # rates and their schedule
    validate_every: Positive = 500  # steps
    checkpoint_every: Positive = 100  # steps
    compile: bool = False  # torch.compile each block
    seed: Count = 0  # of the initialisation and the batches

    def __post_init__(self) -> None:
        if self.model is None and self.new_model is None:
            raise ValueError("it needs `model` (or --model), or a [new_model] table")
        is_pointing = self.model is None and self.new_model and self.new_model.pointer_layers
        if is_pointing and self.optimiser.embedding_rate:
            raise ValueError("pointer_layers need fixed embeddings: set embedding_rate = 0")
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
    def trains_encoding(self) -> bool:
        """Whether gradients reach the encoding of the chunks."""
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
    # Of the answers in `files`, unless yes or no. continuation is PICASO's task, on their prose.
    form: Literal["span", "passage", "continuation"] = "span"
    limit: Positive | None = None  # of the manuals, or of the rows or passages in `files`
    distractors: Count = 0  # how many of a row's paragraphs that are not gold are searched too
    weight: Amount = 1.0  # its share of the steps
    questions: Positive = 8  # in a batch
    quotations: Count = 2  # for each question: its evidence, and then wrong sentences to check

    def __post_init__(self) -> None:
        if bool(self.manuals) == bool(self.files):
            raise ValueError("a source needs either manuals or files")

    @property
    def glob(self) -> str:
        return self.manuals or str(self.files)


class Conversion(_Table):
    """The first stage, which settles what a reader stores."""

    steps: Positive  # of this stage
    sources: Annotated[list[ReaderSource], Meta(min_length=1)]  # its training data
    kv_heads: Positive  # how many heads keep keys and values
    d_state: Count = 16  # with 0 the other heads keep nothing
    rank: Positive = 24  # of the adapter
    pool_sizes: PoolSizes = (3,)  # chunks composed for a question; one is drawn per step


class ReaderRecipe(_Table):
    objective: Literal["reader"]  # selects this kind of recipe
    model: str  # a Llama model or a reader; --model overrides it
    steps: Count  # of the optimiser, after any conversion
    sources: Annotated[list[ReaderSource], Meta(min_length=1)]  # the training data
    held_out: tuple[str, ...] = ()  # names of manuals, for validation and calibration
    conversion: Conversion | None = None  # needed unless `model` is a reader already
    # BPTC: gradients go through the composition into how states are written. Stores must then be
    # encoded again, and another stage is needed to calibrate.
    trains_memory: bool = False
    pool_sizes: PoolSizes = (3, 5, 8)  # chunks composed for a question; one is drawn per step
    without_gold: Share = 0.1  # share of questions that lose the chunks with their evidence
    accumulate: Positive = 2  # batches in a step
    settings: dict[str, Any] = {}  # the model's own settings, saved beside it
    optimiser: Optimiser = msgspec.field(default_factory=Optimiser)  # rates and their schedule
    validate_every: Positive = 500  # steps
    checkpoint_every: Positive = 100  # steps
    seed: Count = 0  # of the initialisation and the batches


class RouterSource(_Table):
    manuals: str | None = None  # folders, each with docs/ and questions.jsonl
    files: str | None = None  # of a public data set
    limit: Positive | None = None  # of the manuals, or of the rows in `files`
    questions: Positive = 5000  # the most that are drawn from each manual or file

    def __post_init__(self) -> None:
        self.as_readers()

    def as_readers(self) -> ReaderSource:
        return ReaderSource(self.manuals, self.files, limit=self.limit)


class RouterRecipe(_Table):
    objective: Literal["router"]  # selects this kind of recipe
    model: str  # which stays frozen; --model overrides it
    sources: Annotated[list[RouterSource], Meta(min_length=1)]  # the training data
    held_out: tuple[str, ...] = ()  # names of manuals to leave out
    settings: dict[str, Any] = {}  # of the stores that it encodes
    seed: Count = 0  # of the draw


AnyRecipe = Recipe | ReaderRecipe | RouterRecipe


def read_recipe(path: Path, overrides: Mapping[str, Any]) -> AnyRecipe:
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
    kind = {"reader": ReaderRecipe, "router": RouterRecipe}.get(str(raw.get("objective")), Recipe)
    try:
        recipe: AnyRecipe = msgspec.convert(raw, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"correct the recipe {path}: {error}") from error
    return msgspec.structs.replace(recipe, settings=check_settings(recipe.settings, str(path)))
