"""Sentence embeddings: through onnxruntime, or sentence-transformers if there is no ONNX file."""

import os
import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from statecache import hub
from statecache.cache import cached_digest, cached_folder
from statecache.errors import ModelError
from statecache.files import digest, file_digest
from statecache.store.store import Pinned

Floats = NDArray[np.float32]

WINDOW_PIECES = 256  # what MiniLM was trained on; its tokenizer.json wrongly says 128
WINDOW_OVERLAP = 32
ONNX_FILES = ("onnx/model.onnx", "model.onnx")
TORCH_FILE = "model.safetensors"


def find_embedder(name: str) -> Pinned:
    """Locate a folder or `HUB_ID[@REVISION]`, downloading it if need be, without loading it."""
    folder, pinned = hub.locate(name, ["*.json", ONNX_FILES[0]], "embedder")
    if not any((folder / file).exists() for file in ONNX_FILES):
        hub.locate(pinned, [ONNX_FILES[1], TORCH_FILE], "embedder")
    return Pinned(pinned, str(folder), embedder_digest(folder))


def embedder_digest(folder: Path) -> str:
    files = [_weights_file(folder), folder / "tokenizer.json"]
    return cached_digest(files, lambda: digest(*map(file_digest, files)))


class Embedder:
    def __init__(self, pinned: Pinned, threads: int, *, bulk: bool) -> None:
        """`bulk` trades a slower start for faster embedding."""
        folder = Path(pinned.folder)
        weights = _weights_file(folder)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
            self._run = (
                _torch_model(folder, threads)
                if weights.name == TORCH_FILE
                else partial(_mean_pooled, _onnx_session(weights, pinned.digest, threads, bulk))
            )
            self._tokenizer.no_padding()
            self._tokenizer.enable_truncation(WINDOW_PIECES, stride=WINDOW_OVERLAP)
            self._tokenizer.encode_special_tokens = True
            self.embed("a")  # proves that it runs, and warms it
        except ModelError:
            raise
        except Exception as error:  # neither library has a common class for its errors
            raise ModelError(
                f"the embedder in {folder} does not run ({error}): fetch it again or use another"
            ) from error

    def embed(self, text: str) -> Floats:
        """Unit vectors, (windows, dimensions): as many as it takes to cover all of `text`."""
        first = self._tokenizer.encode(text)
        # One at a time: a CPU gains nothing from a batch, and would pay for its padding.
        vectors = np.stack([self._run(window.ids) for window in (first, *first.overflowing)])
        unit: Floats = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        return unit.astype(np.float32)


def _weights_file(folder: Path) -> Path:
    for name in (*ONNX_FILES, TORCH_FILE):
        if (folder / name).is_file() and (folder / "tokenizer.json").is_file():
            return folder / name
    raise ModelError(
        f"{folder} is not an embedder: it needs tokenizer.json, and {ONNX_FILES[0]} or {TORCH_FILE}"
    )


def _onnx_session(path: Path, model_digest: str, threads: int, bulk: bool) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # counts only before the import
    import onnxruntime as ort

    def session(file: Path, level: Any, save_to: str = "", **entries: str) -> Any:
        options = ort.SessionOptions()
        options.graph_optimization_level, options.optimized_model_filepath = level, save_to
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        for key, value in {"intra_op.allow_spinning": "0", **entries}.items():
            options.add_session_config_entry(f"session.{key}", value)
        return ort.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])

    def save_optimised(folder: Path) -> None:
        # With the weights in a file of their own, opening the graph maps them instead of parsing.
        target = str(folder / "model.onnx")
        session(path, extended, target, optimized_model_external_initializers_file_name="weights")

    levels = ort.GraphOptimizationLevel
    extended = levels.ORT_ENABLE_EXTENDED
    name = f"embedders/{digest(model_digest, ort.__version__, platform.machine())}"
    if bulk or not (prepared := cached_folder(name, save_optimised)):
        return session(path, extended)
    return session(prepared / "model.onnx", levels.ORT_DISABLE_ALL, disable_prepacking="1")


def _mean_pooled(session: Any, ids: list[int]) -> Floats:
    pieces = np.array([ids], np.int64)
    inputs = {
        "input_ids": pieces,
        "attention_mask": np.ones_like(pieces),
        "token_type_ids": np.zeros_like(pieces),
    }
    hidden: Floats = session.run(None, {i.name: inputs[i.name] for i in session.get_inputs()})[0]
    return np.atleast_2d(hidden[0]).mean(0)  # some exports have pooled already


def _torch_model(folder: Path, threads: int) -> Callable[[list[int]], Floats]:
    try:
        import torch
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise ModelError(
            f"{folder} has no ONNX file: install statecache's extra `sentence-transformers`, "
            "or use an embedder that has one"
        ) from error
    torch.set_num_threads(threads)
    model = SentenceTransformer(str(folder), device="cpu", local_files_only=True).eval()

    @torch.inference_mode()
    def run(ids: list[int]) -> Floats:
        pieces = torch.tensor([ids])
        features = model({"input_ids": pieces, "attention_mask": torch.ones_like(pieces)})
        return np.asarray(features["sentence_embedding"][0], np.float32)

    return run
