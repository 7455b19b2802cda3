"""A model as a folder: finding it by name, opening it, and writing one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from statecache import hub
from statecache.config import BUILTIN, SETTINGS_FILE, Values, own_settings
from statecache.errors import ModelError, UnsupportedModelError
from statecache.files import atomic_write, digest
from statecache.model.chat import CHAT_FILES, CHAT_SETTINGS
from statecache.model.config import Config
from statecache.model.families import FAMILIES, parse_config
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

BUILTIN_FOLDER = Path(__file__).parents[1] / "assets" / "builtin"
CONFIG_FILE = "config.json"
CALIBRATION_FILE = "calibration.safetensors"
OPTIONAL_FILES = (SETTINGS_FILE, WEIGHER_FILE, CALIBRATION_FILE, SHARD_INDEX, *CHAT_FILES)
NEOX_TOKENIZER = "EleutherAI/gpt-neox-20b"  # the state-spaces repositories use it, but hold none
NEOX_VOCAB_SIZE = 50277


@dataclass(frozen=True)
class Model:
    name: str  # `builtin`, an absolute path, or HUB_ID@COMMIT
    weights: Weights
    tokenizer: Tokenizer
    settings: Values  # from the model's own statecache.toml, and else from its chat template

    @property
    def config(self) -> Config:
        return self.weights.config

    @cached_property
    def digest(self) -> str:
        """The model's identity, wherever it lies."""
        return digest(self.weights.digest, self.tokenizer.digest)

    def files(self) -> dict[str, Path]:
        """All that a copy needs, by its name there."""
        folder = self.weights.folder
        names = (CONFIG_FILE, *OPTIONAL_FILES, *weight_files(folder))
        found = {name: folder / name for name in names if (folder / name).is_file()}
        return found | {TOKENIZER_FILE: self.tokenizer.path}


def find_model(name: str) -> Model:
    """Open `builtin`, a folder, or `HUB_ID[@REVISION]`, which is downloaded if need be."""
    if name == BUILTIN:
        return open_model(BUILTIN_FOLDER, name)
    folder, pinned = hub.locate(name, [CONFIG_FILE, TOKENIZER_FILE, *OPTIONAL_FILES], "model")
    _read_config(folder)  # refuse an unsupported model before its weights are fetched
    hub.locate(pinned, [SINGLE_FILE], "model")
    hub.locate(pinned, weight_files(folder), "model")
    return open_model(folder, pinned)


def open_model(folder: Path, name: str) -> Model:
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
    return Model(name, Weights(config, folder), tokenizer, {**implied, **own})


def write_model(
    folder: Path,
    config: Config,
    tensors: Mapping[str, NDArray[Any]],
    tokenizer: Tokenizer,
    settings: Values,
) -> None:
    """Write a folder that `--model` takes and transformers loads."""
    end = min(tokenizer.control_ids, default=None)
    described = {f"{use}_token_id": end for use in ("bos", "eos", "pad")}
    described |= {key: value for key, value in config.described.items() if "dtype" not in key}
    # JSON's strings, numbers and booleans are valid TOML.
    toml = "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in settings.items())
    contents = {
        SINGLE_FILE: serialise(as_stored(config, tensors)),
        **{path.name: path.read_bytes() for path in tokenizer.files},
        SETTINGS_FILE: toml.encode(),
        CONFIG_FILE: json.dumps(described, indent=2).encode() + b"\n",  # last: it marks a model
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        with atomic_write(folder / name) as file:
            file.write(content)


def _read_config(folder: Path) -> Config:
    path = folder / CONFIG_FILE
    try:
        return parse_config(json.loads(path.read_bytes()))
    except FileNotFoundError as error:
        raise ModelError(
            f"{folder} has no {CONFIG_FILE}: give --model the folder of a checkpoint"
        ) from error
    except UnsupportedModelError as error:
        raise UnsupportedModelError(
            f"{path}: {error}; use a dense model whose model_type is one of {', '.join(FAMILIES)}"
        ) from error
    except (ValueError, KeyError, TypeError, ArithmeticError, AttributeError) as error:
        raise ModelError(
            f"{path} does not describe a model ({error}): fetch the model again"
        ) from error


def _tokenizer_folder(folder: Path, config: Config) -> Path:
    fits_neox = 0 <= config.vocab_size - NEOX_VOCAB_SIZE < 128
    if fits_neox and not (folder / TOKENIZER_FILE).exists():
        return hub.locate(NEOX_TOKENIZER, [TOKENIZER_FILE], "model")[0]
    return folder
