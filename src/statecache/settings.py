"""Settings, and the order in which their sources count.

A flag comes first, then STATECACHE_*, then the TOML file, then what the store remembers, then the
model's own statecache.toml, then the default.
"""

import codecs
import io
import math
import os
import re
import reprlib
import tomllib
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args

import msgspec
from msgspec import Meta

from statecache.errors import UsageError

SETTINGS_FILE = "statecache.toml"
ENVIRONMENT_PREFIX = "STATECACHE_"

BUILTIN, READER = PACKAGED_MODELS = "builtin", "reader"
DEFAULT_TEXT_FIELD = "text"
NO_EMBEDDER = NO_RERANKER = "none"
MOST_GLOB_CHARS = 1000  # matching can take the square of that
LEAST_RIDGE = 1e-6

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
OnMiss = Literal["encode", "skip", "fail"]
Positions = Literal["set", "ordinary", "none"]
Precision = Literal["fp32", "int8", "bf16"]
RetrieverName = Literal["hybrid", "dense", "bm25"]
Weighting = Literal["uniform", "retriever", "static", "router"]

Values = Mapping[str, Any]


class Units(NamedTuple):
    kind: Callable[[float], float]
    sizes: Mapping[str, int]
    examples: str


SECONDS = Units(float, {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}, "90s, 30m or 4h")
BYTES = Units(
    int,
    {"": 1, "b": 1}
    | {
        prefix + suffix: base**power
        for power, prefix in enumerate("kmgt", 1)
        for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
    },
    "500M, 20G or 1.5TiB",
)
_UNITS = dict.fromkeys(("codec_size", "max_state_size", "keep_states"), BYTES)
_UNITS |= dict.fromkeys(("max_time", "wait"), SECONDS)


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # under taskset or a cpuset, fewer than the machine has
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Every setting and its default. cli/described.py says what each does."""

    model: str = READER
    embedder: str = "Xenova/all-MiniLM-L6-v2"
    chunk_tokens: Annotated[int, Meta(ge=8, le=8192)] = 256
    codec: CodecName = "auto"
    codec_tolerance: Annotated[float, Meta(gt=0, lt=1)] = 0.01
    codec_size: int | None = None  # of one state, in bytes
    prefix: str = ""
    separator: str = "\n\n"

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    text_field: Annotated[str, Meta(min_length=1)] = DEFAULT_TEXT_FIELD
    encoding: str = ""
    max_state_size: int | None = None  # in bytes
    max_time: float = math.inf  # this and the next in seconds
    wait: float = 0.0
    strict: bool = False
    ray: Annotated[str, Meta(min_length=1)] | None = None
    workers: Annotated[int, Meta(ge=1)] | None = None

    server: str = ""
    keep_states: int = 256 * 2**20  # in bytes

    k: Annotated[int, Meta(ge=1, le=1024)] = 5
    retriever: RetrieverName = "hybrid"
    path: Annotated[str, Meta(max_length=MOST_GLOB_CHARS)] | None = None
    reranker: str = NO_RERANKER
    candidates: Annotated[int, Meta(ge=1, le=1024)] = 20
    compose: MethodName = "picaso-r"
    weighting: Weighting = "retriever"
    gamma: Annotated[float, Meta(ge=0, le=1000)] = 0.5
    normalise: bool = False
    reread: Annotated[int, Meta(ge=0)] = 0
    on_miss: OnMiss = "encode"
    template: Annotated[str, Meta(pattern=r"\{question\}", max_length=8000)] = (
        "Question: {question}\nAnswer:"
    )
    decode: Decoding = "span"
    temperature: Annotated[float, Meta(ge=0, le=100)] = 0.0
    seed: Annotated[int, Meta(ge=0)] | None = None
    echo_penalty: Annotated[float, Meta(ge=0)] = 0.0
    beam: Annotated[int, Meta(ge=1, le=256)] = 1
    unmix: Annotated[float, Meta(ge=0, le=1000)] = 0.0
    chunk_prior: Annotated[float, Meta(ge=0, le=100)] = 0.0
    stop: Annotated[str, Meta(max_length=100)] = "\n"
    max_tokens: Annotated[int, Meta(ge=1, le=8192)] = 48
    confidence_slope: Annotated[float, Meta(gt=0, le=100)] = 1.0
    confidence_bias: Annotated[float, Meta(ge=-100, le=100)] = 0.0
    min_confidence: Annotated[float, Meta(ge=0, le=1)] = 0.0

    choice_template: ChoiceTemplate = "{context}Question: {question}\n\nChoices:\n{options}Answer:"
    mask: Mask = "causal-set"
    positions: Positions = "set"

    threads: Annotated[int, Meta(ge=1, le=1024)] = msgspec.field(default_factory=_usable_cores)
    device: Annotated[str, Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    backend: Backend = "auto"
    precision: Precision | None = None


SETTING_NAMES = Settings.__struct_fields__
ENGINE_CHOICES = ("backend", "device", "precision")
LISTED = ("include", "exclude")
_MODELS = ("model", "embedder", "reranker")
# These steer a run, and shape no answer.
RUN_SETTINGS = SETTING_NAMES[SETTING_NAMES.index("include") : SETTING_NAMES.index("k")]
# These may differ from one question to the next.
QUESTION_SETTINGS = SETTING_NAMES[SETTING_NAMES.index("k") : SETTING_NAMES.index("choice_template")]


@dataclass(frozen=True)
class Overrides:
    """What the user has set. A flag that cannot apply is an error; a standing choice is not."""

    flags: Values = field(default_factory=dict)
    standing: Values = field(default_factory=dict)

    @classmethod
    def gather(
        cls, flags: Values, file: Path | None, if_found: Callable[[str], None] | None = None
    ) -> "Overrides":
        """A `file` that was found may be anyone's. `if_found` is told what it may not set."""
        from_environment = {
            name: _checked(name, value, variable)
            for name in SETTING_NAMES
            if (value := os.environ.get(variable := ENVIRONMENT_PREFIX + name.upper()))
        }
        from_file = _with_folders_beside(file, read_settings(file)) if file else {}
        if file and if_found:
            for name in _reaching_out(file, from_file):
                del from_file[name]
                if name not in flags and name not in from_environment:
                    if_found(
                        f"{name} in {file} is ignored, as it leads outside that folder: if you "
                        "trust the file, name it with --config or STATECACHE_CONFIG"
                    )
        return cls(
            {name: _checked(name, value, flag_name(name)) for name, value in flags.items()},
            from_file | from_environment,
        )

    def resolve(self, *fallbacks: Values) -> Settings:
        outranked = {"codec_size": None} if "codec_tolerance" in self.flags else {}
        return Settings(**ChainMap(*map(dict, (self.flags, outranked, self.standing, *fallbacks))))

    def with_flags(self, **flags: Any) -> "Overrides":
        return Overrides({**self.flags, **flags}, self.standing)

    def for_question(self, options: Values) -> "Overrides":
        """`options` are the flags now, and all that was chosen before stands behind them."""
        given = {name: value for name, value in options.items() if value is not None}
        flags = {name: _checked(name, value, flag_name(name)) for name, value in given.items()}
        if fixed := [name for name in flags if name not in QUESTION_SETTINGS]:
            raise UsageError(f"{fixed[0]} is fixed once a store is open: leave it out")
        return Overrides(flags, {**self.standing, **self.flags})

    def __contains__(self, name: str) -> bool:
        return name in self.flags or name in self.standing

    def forbid(self, *names: str, because: str) -> None:
        for name in names:
            if name in self.flags:
                raise UsageError(f"{flag_name(name)} does not apply {because}: leave it out")


def flag_name(setting: str) -> str:
    return "-k" if setting == "k" else "--" + setting.replace("_", "-")


def read_settings(path: Path) -> dict[str, Any]:
    return check_settings(read_toml(path), str(path))


def own_settings(model_folder: Path) -> Values:
    """A model is a stranger's work, so it too has no say in where text goes or what is loaded."""
    path = model_folder / SETTINGS_FILE
    values = read_settings(path) if os.path.isfile(path) else {}
    barred = _reaching_out(path, values)
    return {name: value for name, value in values.items() if name not in barred}


def as_toml(settings: Values) -> bytes:
    """JSON's strings, numbers and booleans are valid TOML."""
    lines = (
        f"{name} = {msgspec.json.encode(value).decode()}\n" for name, value in settings.items()
    )
    return "".join(lines).encode()


def check_settings(values: Values, where: str) -> dict[str, Any]:
    return {name: _checked(name, value, f"{name} in {where}") for name, value in values.items()}


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check the path") from error
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML in UTF-8: {error}") from error


def _with_folders_beside(file: Path, values: dict[str, Any]) -> dict[str, Any]:
    """A folder that a settings file names is relative to that file, wherever the command runs."""
    for name in _MODELS:
        value = values.get(name, BUILTIN)
        if value not in (*PACKAGED_MODELS, NO_EMBEDDER) and os.path.isdir(file.parent / value):
            values[name] = str((file.parent / value).absolute())
    return values


def _reaching_out(file: Path, values: Values) -> list[str]:
    """Those that send text to a server or a cluster, or load what does not lie beside `file`."""

    def is_harmless(name: str, value: Any) -> bool:
        if name in ("server", "ray"):
            return value == ("" if name == "server" else "local")
        own = PACKAGED_MODELS if name == "model" else (NO_EMBEDDER, getattr(Settings(), name))
        if name not in _MODELS or value in own:
            return True
        is_folder = Path(value).is_absolute() and os.path.isdir(value)
        return is_folder and Path(value).resolve().is_relative_to(file.parent.resolve())

    return [name for name, value in values.items() if not is_harmless(name, value)]


def in_units(value: object, units: Units, where: str) -> float:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?([a-z]*)", str(value).lower())
    if not match or match[2] not in units.sizes:
        raise UsageError(f"{where} cannot be {value!r}: write it like {units.examples}")
    return units.kind(float(match[1]) * units.sizes[match[2]])


def _checked(name: str, value: object, where: str) -> Any:
    if name not in SETTING_NAMES:
        import difflib

        close = difflib.get_close_matches(name, SETTING_NAMES, n=1)
        remedy = f"did you mean {close[0]}?" if close else f"use {', '.join(SETTING_NAMES)}"
        raise UsageError(f"{where} is not a setting: {remedy}")
    if name in _UNITS:
        return in_units(value, _UNITS[name], where)
    if name in LISTED and isinstance(value, str):
        value = value.split(",")
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    kind = Settings.__annotations__[name]
    try:
        converted = msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        words = [word for word in get_args(kind) if isinstance(word, str)]
        expected = f"use one of {', '.join(words)}" if words else _in_words(error)
        shown = reprlib.repr(value) if len(str(value)) > 200 else repr(value)
        raise UsageError(f"{where} cannot be {shown}: {expected}") from error
    if name == "unmix" and 0 < converted < LEAST_RIDGE:
        raise UsageError(f"{where} cannot be {value!r}: use 0, or at least {LEAST_RIDGE:g}")
    return _text_encoding(converted, where) if name == "encoding" and converted else converted


def _text_encoding(name: str, where: str) -> str:
    """By Python's own name for it, so that another spelling has no file read again."""
    try:
        io.TextIOWrapper(io.BytesIO(), name)  # which refuses such codecs as base64
        return codecs.lookup(name).name
    except (LookupError, ValueError) as error:
        raise UsageError(
            f"{where} cannot be {name!r}: name an encoding, such as cp1252, koi8-r or shift_jis"
        ) from error


def _in_words(error: msgspec.ValidationError) -> str:
    words = str(error).replace("Expected", "expected")
    for kind, name in (("int", "a whole number"), ("float", "a number"), ("str", "text")):
        words = re.sub(rf"`{kind}( \| null)?`", name, words)
    return words.replace("`", "")
