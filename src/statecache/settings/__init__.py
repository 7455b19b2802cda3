"""Every setting, with its type, limits and default. overrides.py gathers the values."""

import codecs
import io
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
from msgspec import Meta

SETTINGS_FILE = "statecache.toml"
ENVIRONMENT_PREFIX = "STATECACHE_"

BUILTIN, READER = PACKAGED_MODELS = "builtin", "reader"
DEFAULT_TEXT_FIELD = "text"
NO_EMBEDDER = NO_RERANKER = "none"
MULTILINGUAL = "multilingual"
MULTILINGUAL_EMBEDDER = (
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    "@e8f8c211226b894fcb81acc59f3b34ba3efd5f42"
)
MAX_GLOB_CHARS = 1000  # matching can take the square of that
MIN_RIDGE = 1e-6

Backend = Literal["auto", "reference", "native", "mamba-ssm"]
# It must end in text of its own, as an answer's first token is read off the prompt's last.
ChoiceTemplate = Annotated[str, Meta(pattern=r"(?s)^(?=.*\{question\})(?=.*\{options\}).*[^}]\Z")]
CodecName = Literal["auto", "fp32", "fp16", "int8"]
Decoding = Literal["span", "free"]
Mask = Literal["causal-set", "prefix-set", "causal", "prefix"]
MethodName = Literal[
    "picaso-r", "picaso-s", "caso", "soup", "sum", "max", "mean-kv", "concat", "piconcat-r", "none"
]
TEXT_METHODS = ("concat", "piconcat-r", "none")  # the baselines, which use no chunk's state
NonEmpty = Annotated[str, Meta(min_length=1)]
OnMiss = Literal["encode", "skip", "fail"]
Positions = Literal["set", "ordinary", "none"]
Precision = Literal["fp32", "int8", "bf16"]
RetrieverName = Literal["hybrid", "dense", "bm25"]
Weighting = Literal["uniform", "retriever", "static", "router"]

Values = Mapping[str, Any]


class Scope(Enum):
    """What a setting applies to."""

    STORE = auto()  # fixed by the first `encode`
    RUN = auto()  # steers one run, and changes no answer
    QUESTION = auto()  # may differ from one question to the next
    CHOICE = auto()  # the prompt of `choose`
    MACHINE = auto()  # where and how the model runs


@dataclass(frozen=True)
class Spec:
    """What a setting's type does not say."""

    scope: Scope
    metavar: str | None  # names the value in the help; None for a switch
    help: str
    # Makes the value from what was written, or raises a ValueError that says how to write it.
    parse: Callable[[Any], Any] | None = None


_store = partial(Spec, Scope.STORE)
_run = partial(Spec, Scope.RUN)
_question = partial(Spec, Scope.QUESTION)
_choice = partial(Spec, Scope.CHOICE)
_machine = partial(Spec, Scope.MACHINE)


def _in_units(value: object, units: Mapping[str, int], examples: str) -> float:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?([a-z]*)", str(value).lower())
    if not match or match[2] not in units:
        raise ValueError(f"write it like {examples}")
    return float(match[1]) * units[match[2]]


def _seconds(value: object) -> float:
    return _in_units(value, {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}, "90s, 30m or 4h")


def _bytes(value: object) -> int:
    units = {
        prefix + suffix: base**power
        for power, prefix in enumerate("kmgt", 1)
        for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
    }
    return int(_in_units(value, {"": 1, "b": 1} | units, "500M, 20G or 1.5TiB"))


def _globs(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _embedder(value: object) -> object:
    return MULTILINGUAL_EMBEDDER if value == MULTILINGUAL else value


def _ridge(value: object) -> float:
    ridge = msgspec.convert(value, float, strict=False)
    if 0 < ridge < MIN_RIDGE:
        raise ValueError(f"use 0, or at least {MIN_RIDGE:g}")
    return ridge


def _text_encoding(value: object) -> str:
    """The codec's canonical name, so that another spelling does not cause files to be reread."""
    if not (name := msgspec.convert(value, str)):
        return name
    try:
        io.TextIOWrapper(io.BytesIO(), name)  # which refuses such codecs as base64
        return codecs.lookup(name).name
    except (LookupError, ValueError) as error:
        raise ValueError("name an encoding, such as cp1252, koi8-r or shift_jis") from error


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # under taskset or a cpuset, fewer than the machine has
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Sizes are in bytes, and times in seconds. The help and docs/reference.md come from here."""

    model: Annotated[
        str, _store("NAME", "reader, builtin, HUB_ID[@REVISION] or a folder. A store remembers it.")
    ] = READER
    embedder: Annotated[
        str,
        _store(
            "NAME",
            "multilingual, a Hub id or a folder; none uses BM25 only, and needs no download.",
            _embedder,
        ),
    ] = "Xenova/all-MiniLM-L6-v2"
    chunk_tokens: Annotated[
        int, Meta(ge=8, le=8192), _store("N", "Maximum tokens in a chunk; 128 for builtin.")
    ] = 256
    codec: Annotated[
        CodecName, _store("NAME", "How states are compressed; auto keeps what the model needs.")
    ] = "auto"
    codec_tolerance: Annotated[
        float,
        Meta(gt=0, lt=1),
        _store("SHARE", "The share of a state's information that the auto codec may lose."),
    ] = 0.01
    codec_size: Annotated[
        int | None,
        _store(
            "SIZE",
            "The auto codec's budget per state, such as 40k, in place of a tolerance.",
            _bytes,
        ),
    ] = None
    prefix: Annotated[str, _store("TEXT", "Read before every chunk, after any BOS token.")] = ""
    separator: Annotated[str, _store("TEXT", "Read after every chunk.")] = "\n\n"

    include: Annotated[
        tuple[str, ...], _run("GLOB", "Read only matching files; repeatable, remembered.", _globs)
    ] = ()
    text_field: Annotated[
        NonEmpty, _run("NAME", "The field of a JSON row that holds its text; remembered.")
    ] = DEFAULT_TEXT_FIELD
    encoding: Annotated[
        str,
        _run(
            "NAME", "The encoding of non-Unicode files, such as cp1251; remembered.", _text_encoding
        ),
    ] = ""
    max_state_size: Annotated[
        int | None,
        _run(
            "SIZE",
            "Disk space for states, such as 20G; 0 stores none. Remembered; at first, half of the "
            "free disk.",
            _bytes,
        ),
    ] = None
    max_time: Annotated[
        float,
        _run(
            "TIME", "Stop after this long, such as 4h, and exit 4. The next run resumes.", _seconds
        ),
    ] = math.inf
    wait: Annotated[
        float,
        _run("TIME", "How long to wait for another writer, such as 10m, before exit 11.", _seconds),
    ] = 0.0
    strict: Annotated[bool, _run(None, "Also exit 3 for files that failed in an earlier run.")] = (
        False
    )
    ray: Annotated[
        NonEmpty | None, _run("ADDRESS", "Run on a Ray cluster: HOST:PORT, or local.")
    ] = None
    workers: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        _run("N", "Maximum Ray actors; by default one per GPU, or else per core."),
    ] = None
    server: Annotated[str, _run("URL", "Send the question to a running `statecache serve`.")] = ""
    keep_states: Annotated[
        int, _run("SIZE", "Memory for recently used states, such as 2G.", _bytes)
    ] = 256 * 2**20

    k: Annotated[
        int,
        Meta(ge=1, le=1024),
        _question("N", "How many chunks to retrieve; by default 8 for the reader, else 5."),
    ] = 5
    retriever: Annotated[
        RetrieverName,
        _question("NAME", "Search by embeddings, keywords or both; bm25 if there is no embedder."),
    ] = "hybrid"
    path: Annotated[
        Annotated[str, Meta(max_length=MAX_GLOB_CHARS)] | None,
        _question("GLOB", "Search only matching files, or this folder; * also matches /."),
    ] = None
    exclude: Annotated[
        tuple[str, ...],
        _question("GLOB", "Skip matching files; repeatable. Only encode remembers it.", _globs),
    ] = ()
    reranker: Annotated[
        str, _question("NAME", "A cross-encoder to rerank the candidates: a Hub id or a folder.")
    ] = NO_RERANKER
    candidates: Annotated[
        int,
        Meta(ge=1, le=1024),
        _question("N", "How many chunks a reranker or a learned weighting picks k from."),
    ] = 20
    compose: Annotated[MethodName, _question("METHOD", "How the chunks' states are combined.")] = (
        "picaso-r"
    )
    weighting: Annotated[
        Weighting,
        _question("NAME", "How the chunks are weighted; static and router need weighers."),
    ] = "retriever"
    gamma: Annotated[
        float,
        Meta(ge=0, le=1000),
        _question("X", "How strongly the retriever weighting favours the best score."),
    ] = 0.5
    normalise: Annotated[
        bool, _question(None, "Normalise the states, per head, before composing them.")
    ] = False
    reread: Annotated[
        int, Meta(ge=0), _question("N", "Read the best N chunks as text, after the others' states.")
    ] = 0
    on_miss: Annotated[
        OnMiss, _question("ACTION", "What to do if a chunk's state is missing or damaged.")
    ] = "encode"
    template: Annotated[
        str,
        Meta(pattern=r"\{question\}", max_length=8000),
        _question("TEXT", "The prompt that follows the chunks. It must contain {question}."),
    ] = "Question: {question}\nAnswer:"
    decode: Annotated[
        Decoding,
        _question("MODE", "Quote the retrieved text, or generate freely like a chat model."),
    ] = "span"
    temperature: Annotated[
        float, Meta(ge=0, le=100), _question("T", "Sampling temperature; 0 is greedy.")
    ] = 0.0
    seed: Annotated[
        Annotated[int, Meta(ge=0)] | None, _question("N", "Random seed for sampling.")
    ] = None
    echo_penalty: Annotated[
        float,
        Meta(ge=0),
        _question("X", "Log-probability penalty on starting a quote with a word of the question."),
    ] = 0.0
    beam: Annotated[
        int,
        Meta(ge=1, le=256),
        _question(
            "N", "Beam width for quotes; the answer is the beams' consensus. Not for sampling."
        ),
    ] = 1
    unmix: Annotated[
        float,
        Meta(ge=0, le=1000),
        _question(
            "X", "Ridge term for unmixing, from 1e-6; only for a model trained with it.", _ridge
        ),
    ] = 0.0
    chunk_prior: Annotated[
        float,
        Meta(ge=0, le=100),
        _question(
            "X",
            "A quote's odds are multiplied by its chunk's relevance to this power. Without a beam, "
            "it affects only the first token.",
        ),
    ] = 0.0
    stop: Annotated[
        str, Meta(max_length=100), _question("TEXT", "Stop sequence. Special tokens also stop.")
    ] = "\n"
    max_tokens: Annotated[
        int,
        Meta(ge=1, le=8192),
        _question("N", "Maximum tokens in an answer; 256 for the reader, 128 for chat models."),
    ] = 48
    confidence_slope: Annotated[
        float, Meta(gt=0, le=100), _question("X", "Calibrates confidence: multiplies its log-odds.")
    ] = 1.0
    confidence_bias: Annotated[
        float,
        Meta(ge=-100, le=100),
        _question("X", "Calibrates confidence: added to its log-odds, after the slope."),
    ] = 0.0
    min_confidence: Annotated[
        float,
        Meta(ge=0, le=1),
        _question(
            "P", "Decline below this confidence; 0 always answers. The model sets the default."
        ),
    ] = 0.0
    english_only: Annotated[
        bool, _question(None, "Decline other languages. The model sets the default.")
    ] = False

    choice_template: Annotated[
        ChoiceTemplate,
        _choice(
            "TEXT", "The prompt. It must contain {question} and {options}, and end in plain text."
        ),
    ] = "{context}Question: {question}\n\nChoices:\n{options}Answer:"
    mask: Annotated[Mask, _choice("NAME", "The prompt's attention mask.")] = "causal-set"
    positions: Annotated[Positions, _choice("NAME", "The prompt's position ids.")] = "set"

    threads: Annotated[
        int, Meta(ge=1, le=1024), _machine("N", "Maximum threads; by default one per usable core.")
    ] = msgspec.field(default_factory=_usable_cores)
    device: Annotated[
        str,
        Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$"),
        _machine("DEVICE", "cpu, cuda or cuda:N; by default CUDA if it is usable."),
    ] = "auto"
    backend: Annotated[
        Backend, _machine("NAME", "reference is plain torch, native is C++, mamba-ssm is for GPUs.")
    ] = "auto"
    precision: Annotated[
        Precision | None,
        _machine(
            "TYPE", "The weights' type; by default int8 with native, bf16 on a GPU, else fp32."
        ),
    ] = None


SETTING_NAMES = Settings.__struct_fields__
SPECS: Mapping[str, Spec] = {
    name: get_args(Settings.__annotations__[name])[-1] for name in SETTING_NAMES
}
RUN_SETTINGS = tuple(name for name, spec in SPECS.items() if spec.scope is Scope.RUN)
QUESTION_SETTINGS = tuple(name for name, spec in SPECS.items() if spec.scope is Scope.QUESTION)
ENGINE_CHOICES = ("backend", "device", "precision")


def type_of(setting: str) -> Any:
    """Without its annotations, and without None."""
    kind = Settings.__annotations__[setting]
    wrappers: tuple[object, ...] = Annotated, Union, UnionType
    while get_origin(kind) in wrappers:
        kind = get_args(kind)[0]
    return kind


def choices_of(setting: str) -> tuple[str, ...]:
    kind = type_of(setting)
    return get_args(kind) if get_origin(kind) is Literal else ()


def flag_name(setting: str) -> str:
    return "-k" if setting == "k" else "--" + setting.replace("_", "-")
