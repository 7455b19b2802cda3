"""A model as a folder: finding it by name, opening it, and writing one."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from statecache import hub
from statecache.errors import ModelError, UnsupportedModelError
from statecache.files import digest, write_files
from statecache.model.chat import CHAT_FILES, CHAT_SETTINGS
from statecache.model.config import Config
from statecache.model.families import families, parse_config
from statecache.model.reader import READER_FILES, ReaderParameters, read_reader
from statecache.model.tokenizer import TOKENIZER_FILE, Tokenizer
from statecache.model.weigher import WEIGHER_FILE
from statecache.model.weights import (
    SHARD_INDEX,
    SINGLE_FILE,
    Weights,
    as_stored,
    serialise,
    weight_files,
)
from statecache.settings import PACKAGED_MODELS, SETTINGS_FILE, Values
from statecache.settings.overrides import as_toml, own_settings

ASSETS = Path(__file__).parents[1] / "assets"
CONFIG_FILE = "config.json"
CALIBRATION_FILE = "calibration.safetensors"
OPTIONAL_FILES = (SETTINGS_FILE, WEIGHER_FILE, CALIBRATION_FILE, SHARD_INDEX, *CHAT_FILES)
OWN_READER_FILES = (*READER_FILES, SETTINGS_FILE, WEIGHER_FILE, CALIBRATION_FILE)
# Probes ask it to copy word for word, which needs more of its keys and values than an answer does.
TRANSFORMER_TOLERANCE = 0.06
NEOX_TOKENIZER = "EleutherAI/gpt-neox-20b"  # the state-spaces repositories use it, but hold none
NEOX_VOCAB_SIZE = 50277


@dataclass(frozen=True)
class Model:
    name: str  # `builtin`, `reader`, an absolute path, or HUB_ID@COMMIT
    weights: Weights  # of a reader, its base model's
    tokenizer: Tokenizer
    settings: Values  # from the model's own statecache.toml, and else from its chat template
    reader: ReaderParameters | None = None

    @property
    def folder(self) -> Path:
        return (self.reader or self.weights).folder

    @cached_property
    def config(self) -> Config:
        return replace(self.weights.config, hybrid=self.reader.hybrid if self.reader else None)

    @cached_property
    def digest(self) -> str:
        """Names all that shapes the model's states, wherever it lies."""
        of_reader = [self.reader.memory_digest] if self.reader else []
        return digest(self.weights.digest, self.tokenizer.digest, *of_reader)

    def files(self, *, with_base: bool = True) -> dict[str, Path]:
        """All that a copy needs, by its name there. A reader can fetch its base by itself."""
        base = self.weights.folder
        names = (CONFIG_FILE, *OPTIONAL_FILES, *weight_files(base))
        found = _present(base, names) | {TOKENIZER_FILE: self.tokenizer.path}
        if not self.reader:
            return found
        return (found if with_base else {}) | _present(self.folder, OWN_READER_FILES)


def find_model(name: str) -> Model:
    """Open a model of the package, a folder, or `HUB_ID[@REVISION]`, downloading what it needs."""
    if name in PACKAGED_MODELS:
        return open_model(ASSETS / name, name)
    folder, pinned = hub.locate(name, [CONFIG_FILE, READER_FILES[0]], "model")
    if (folder / READER_FILES[0]).is_file():
        return open_model(*hub.locate(pinned, OWN_READER_FILES, "model"))
    return open_model(*_fetch_checkpoint(pinned))


def open_model(folder: Path, name: str) -> Model:
    if not (reader := read_reader(folder)):
        return _open_checkpoint(folder, name)
    has_base = (folder / CONFIG_FILE).is_file()  # as in a snapshot
    base = folder if has_base else _fetch_checkpoint(reader.base, reader.base_sha256)[0]
    model = _open_checkpoint(base, name)
    reader.require_fit(model.config)
    return replace(model, settings=own_settings(folder), reader=reader)


def has_packaged_base(folder: Path, name: str) -> bool:
    """Whether a copy of the packaged model `name` has the same base as today's, or none."""
    own, today = read_reader(folder), read_reader(ASSETS / name)
    return not (own and today) or own.base == today.base


def _fetch_checkpoint(name: str, sha256: Mapping[str, str] = {}) -> tuple[Path, str]:
    small = [CONFIG_FILE, TOKENIZER_FILE, *(sha256.keys() - {SINGLE_FILE} or OPTIONAL_FILES)]
    folder, pinned = hub.locate(name, small, "model", sha256=sha256)
    _read_config(folder)  # refuse an unsupported model before its weights are fetched
    if not (folder / SHARD_INDEX).exists():
        hub.locate(pinned, [CONFIG_FILE, SINGLE_FILE], "model", sha256=sha256)
    return hub.locate(pinned, weight_files(folder), "model", sha256=sha256)


def _open_checkpoint(folder: Path, name: str) -> Model:
    config = _read_config(folder)
    tokenizer = Tokenizer(_tokenizer_folder(folder, config) / TOKENIZER_FILE)
    if tokenizer.size > config.vocab_size:
        raise ModelError(
            f"{tokenizer.path} has {tokenizer.size} tokens but the model only {config.vocab_size}: "
            "use the tokenizer that came with it"
        )
    own, chat = own_settings(folder), tokenizer.chat
    is_framed = "prefix" in own and "template" in own
    implied = {**CHAT_SETTINGS, **({} if is_framed else chat.frame())} if chat else {}
    if not config.recurrent:
        implied["codec_tolerance"] = TRANSFORMER_TOLERANCE
    return Model(name, Weights(config, folder), tokenizer, {**implied, **own})


def _present(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    return {name: folder / name for name in names if (folder / name).is_file()}


def write_model(
    folder: Path,
    config: Config,
    tensors: Mapping[str, NDArray[Any]],
    tokenizer: Tokenizer,
    settings: Values,
) -> None:
    """Write a folder that `--model` takes and transformers loads."""
    end = min(tokenizer.control_ids, default=None)
    hf_config = {f"{use}_token_id": end for use in ("bos", "eos", "pad")}
    hf_config |= {key: value for key, value in config.hf_config.items() if "dtype" not in key}
    contents = {
        SINGLE_FILE: serialise(as_stored(config, tensors)),
        **{path.name: path.read_bytes() for path in tokenizer.files},
        SETTINGS_FILE: as_toml(settings),
        CONFIG_FILE: json.dumps(hf_config, indent=2).encode() + b"\n",  # last: it marks a model
    }
    write_files(folder, contents)


def _read_config(folder: Path) -> Config:
    path = folder / CONFIG_FILE
    try:
        return parse_config(json.loads(path.read_bytes()))
    except FileNotFoundError as error:
        raise ModelError(
            f"{folder} has no {CONFIG_FILE}: give --model the folder of a checkpoint"
        ) from error
    except UnsupportedModelError as error:
        known = ", ".join(families())
        raise UnsupportedModelError(
            f"{path}: {error}; use a dense model whose model_type is one of {known}"
        ) from error
    except (ValueError, KeyError, TypeError, ArithmeticError, AttributeError) as error:
        raise ModelError(
            f"{path} does not describe a model ({error}): fetch the model again"
        ) from error


def _tokenizer_folder(folder: Path, config: Config) -> Path:
    fits_neox = 0 <= config.vocab_size - NEOX_VOCAB_SIZE < 128
    if fits_neox and not (folder / TOKENIZER_FILE).exists():
        return hub.locate(NEOX_TOKENIZER, [TOKENIZER_FILE], "model", follow=False)[0]
    return folder
