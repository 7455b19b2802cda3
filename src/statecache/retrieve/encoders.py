"""What embedders and rerankers share: their files, and running them through onnxruntime."""

import itertools
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from statecache import hub
from statecache.arrays import Floats
from statecache.cache import cached_digest, cached_folder
from statecache.errors import ModelError
from statecache.files import digest, file_digest
from statecache.store.makeup import Pinned

Run = Callable[[tokenizers.Encoding], Floats]

ONNX_FILES = ("onnx/model.onnx", "model.onnx")
TORCH_FILE = "model.safetensors"
POOLING_FILE = "1_Pooling/config.json"  # of sentence-transformers
TORCH_SETTINGS = (
    "config.json",
    "config_sentence_transformers.json",
    "modules.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
)


def find_encoder(name: str, role: str) -> Pinned:
    """Locate a folder or `HUB_ID[@REVISION]`, downloading it if need be, without loading it."""
    folder, pinned = _fetch(name, role)
    files = [*_weights_files(folder, role), folder / "tokenizer.json"]
    files += filter(Path.is_file, [folder / POOLING_FILE])
    identity = cached_digest(files, lambda: digest(*map(file_digest, files)))
    return Pinned(pinned, str(folder), identity)


def _fetch(name: str, role: str) -> tuple[Path, str]:
    """Only the first kind of weights that the repository has."""
    pinned = name
    for weights in (*ONNX_FILES, TORCH_FILE):
        data = [f"{weights}_data", f"{weights}.data"]
        beside = TORCH_SETTINGS if weights == TORCH_FILE else data
        folder, pinned = hub.locate(
            pinned, ["tokenizer.json", POOLING_FILE, weights, *beside], role
        )
        if (folder / weights).is_file():
            break
    last, numbers = data[0], itertools.count(1)
    while (folder / last).is_file():  # the data may go on in `_data_1`, `_data_2`, ...
        last = f"{data[0]}_{next(numbers)}"
        hub.locate(pinned, ["tokenizer.json", last], role)
    return folder, pinned


def weights_file(folder: Path, role: str) -> Path:
    for name in (*ONNX_FILES, TORCH_FILE):
        if (folder / name).is_file() and (folder / "tokenizer.json").is_file():
            return folder / name
    raise ModelError(
        f"{folder} holds no {role}: it needs tokenizer.json, and {ONNX_FILES[0]} or {TORCH_FILE}"
    )


def files_of(folder: Path, role: str) -> dict[str, Path]:
    """All that a copy needs, by its name there."""
    paths = [*_weights_files(folder, role), *folder.glob("**/*.json")]
    return {str(path.relative_to(folder)): path for path in paths}


def _weights_files(folder: Path, role: str) -> list[Path]:
    weights = weights_file(folder, role)
    return [path for glob in _with_data(weights.name) for path in sorted(weights.parent.glob(glob))]


def _with_data(name: str) -> tuple[str, str]:
    """As globs. A large ONNX graph keeps its weights in files beside it."""
    return name, f"{name}?data*"


def load_tokenizer(folder: Path) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()  # one text at a time: a CPU gains nothing from a batch
    tokenizer.encode_special_tokens = True
    return tokenizer


@contextmanager
def explaining_failure(folder: Path, role: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except ImportError as error:
        raise ModelError(
            f"{folder} has no ONNX file: install statecache's extra `sentence-transformers`, "
            f"or use another {role} that has one"
        ) from error
    except Exception as error:  # none of the libraries has a common class for its errors
        raise ModelError(
            f"the {role} in {folder} does not run ({error}): fetch it again or use another"
        ) from error


def inputs(encoding: tokenizers.Encoding) -> dict[str, NDArray[np.int64]]:
    return {
        "input_ids": np.array([encoding.ids], np.int64),
        "attention_mask": np.array([encoding.attention_mask], np.int64),
        "token_type_ids": np.array([encoding.type_ids], np.int64),
    }


def open_onnx(path: Path, model_digest: str, threads: int, many: bool) -> Run:
    """The model's first output, for one text. `many` trades a slower start for faster runs."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # counts only before the import
    import onnxruntime as ort

    def session(file: Path, level: Any, save_to: str = "", **entries: str) -> Any:
        options = ort.SessionOptions()
        options.graph_optimization_level, options.optimized_model_filepath = level, save_to
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        # Its threads may spin during a run, but must leave the cores to ours afterwards.
        for key, value in {"force_spinning_stop": "1", **entries}.items():
            options.add_session_config_entry(f"session.{key}", value)
        return ort.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])

    def save_optimised(folder: Path) -> None:
        # With the weights in a file of their own, opening the graph maps them instead of parsing.
        target = str(folder / "model.onnx")
        session(path, extended, target, optimized_model_external_initializers_file_name="weights")

    levels = ort.GraphOptimizationLevel
    extended, as_saved = levels.ORT_ENABLE_EXTENDED, levels.ORT_DISABLE_ALL
    name = f"encoders/{digest(model_digest, ort.__version__, platform.machine())}"
    if prepared := cached_folder(name, save_optimised):
        opened = session(prepared / "model.onnx", as_saved, disable_prepacking="0" if many else "1")
    else:
        opened = session(path, extended)
    wanted = [argument.name for argument in opened.get_inputs()]

    def run(encoding: tokenizers.Encoding) -> Floats:
        given = inputs(encoding)
        return opened.run(None, {name: given[name] for name in wanted})[0][0]

    return run
