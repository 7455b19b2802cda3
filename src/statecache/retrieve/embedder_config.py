"""How an embedder's files say that a text becomes a vector, as sentence-transformers reads them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from statecache.arrays import Floats
from statecache.errors import UnsupportedModelError
from statecache.retrieve import encoders
from statecache.retrieve.encoders import read_settings

DEFAULT_WINDOW_TOKENS = 256  # unless the files say: MiniLM's, whose tokenizer.json wrongly says 128

Layer = Callable[[Floats], Floats]

# By the flag that older files set, in the order in which their vectors are joined.
POOLING_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
ACTIVATIONS: dict[str, Layer] = {
    "Identity": lambda x: x,
    "ReLU": lambda x: x.clip(0),
    "Tanh": np.tanh,
}


class Step(msgspec.Struct, frozen=True, omit_defaults=True):
    """A Dense layer in the folder `path`. With no path, a Normalize."""

    path: str = ""
    activation: str = ""


class EmbedderConfig(msgspec.Struct, frozen=True, omit_defaults=True):
    """Its JSON is part of an embedder's digest, so a new field needs a default."""

    window: int = DEFAULT_WINDOW_TOKENS  # with the prompt and the special tokens
    question_prompt: str = ""
    text_prompt: str = ""
    lowers_case: bool = False
    pooling: tuple[str, ...] = ("mean",)
    pools_prompt: bool = True
    steps: tuple[Step, ...] = ()  # after the pooling
    weights: str = ""  # the digest of theirs
    dimensions: int | None = None  # that are kept, of a Matryoshka model's

    def pool(self, tokens: Floats, first: int) -> Floats:
        """From (tokens, width) to one vector, of those from `first` on."""
        kept = tokens[first:]
        ways: dict[str, Callable[[], Floats]] = {
            "cls": lambda: kept[0],
            "max": lambda: kept.max(0),
            "mean": lambda: kept.mean(0),
            "mean_sqrt_len_tokens": lambda: kept.sum(0) / len(kept) ** 0.5,
            "weightedmean": lambda: np.average(kept, 0, 1 + np.arange(first, len(tokens))),
            "lasttoken": lambda: kept[-1],
        }
        return np.concatenate([ways[mode]() for mode in self.pooling])

    def load_steps(self, folder: Path) -> list[Layer]:
        return [
            _dense(folder / it.path, it.activation) if it.path else normalised for it in self.steps
        ]


def normalised(vectors: Floats) -> Floats:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


def plain_config(folder: Path) -> EmbedderConfig:
    """Needs no more digest than that of the weights, the tokenizer and the pooling's file."""
    pooling = read_settings(folder / encoders.POOLING_FILE)
    for flag in ("cls_token", "lasttoken"):
        mode = POOLING_MODES[flag]
        if pooling.get(f"pooling_mode_{flag}") or pooling.get("pooling_mode") == mode:
            return EmbedderConfig(pooling=(mode,))
    return EmbedderConfig()


def read_config(folder: Path) -> EmbedderConfig:
    """Raises for whatever is not supported."""
    modules, settings = encoders.modules(folder), read_settings(folder / encoders.LENGTH_FILE)
    for name in ("processing_kwargs", "query_length", "document_length", "query_expansion"):
        if settings.get(name):
            raise _unsupported(folder, name)
    max_tokens = encoders.positions(folder).max_tokens
    window = (
        settings.get("max_seq_length") or (max_tokens if modules else None) or DEFAULT_WINDOW_TOKENS
    )

    named = read_settings(folder / encoders.PROMPTS_FILE)
    prompts, default = named.get("prompts") or {}, named.get("default_prompt_name")
    question_prompt, text_prompt = (
        next(filter(None, map(prompts.get, (*names, default))), "")
        for names in (["query"], ["document", "passage", "corpus"])
    )

    pooling = _pooling_settings(folder, modules)
    is_onnx = encoders.weights_file(folder, "embedder").name != encoders.TORCH_FILE
    steps = _steps(folder, modules) if is_onnx else ()  # or the library runs them itself
    weights = encoders.module_weights(folder)
    return EmbedderConfig(
        window=min(window, max_tokens or window),
        question_prompt=question_prompt,
        text_prompt=text_prompt,
        lowers_case=bool(settings.get("do_lower_case")),
        pooling=_pooling_modes(folder, pooling),
        pools_prompt=bool(pooling.get("include_prompt", True)),
        steps=steps,
        weights=encoders.digest_of(weights) if weights else "",
        dimensions=named.get("truncate_dim"),
    )


def _kind(module: encoders.Module) -> str:
    """The library has moved its classes about. Another package's are not the same."""
    is_own = module.type.startswith("sentence_transformers.")
    return module.type.rpartition(".")[2] if is_own else module.type


def _pooling_settings(folder: Path, modules: list[encoders.Module]) -> dict[str, Any]:
    for module in modules:
        if _kind(module) == "Pooling":
            return _module_settings(folder, module)
    config = read_settings(folder / encoders.CONFIG_FILE)
    architecture = (config.get("architectures") or [""])[0]
    is_causal = architecture.endswith("ForCausalLM") and config.get("is_causal", True)
    default = {"pooling_mode": "lasttoken" if is_causal else "mean"}
    return read_settings(folder / encoders.POOLING_FILE) or default


def _pooling_modes(folder: Path, pooling: dict[str, Any]) -> tuple[str, ...]:
    flagged = [mode for flag, mode in POOLING_MODES.items() if pooling.get(f"pooling_mode_{flag}")]
    named = pooling.get("pooling_mode") or flagged or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    if others := set(modes) - {*POOLING_MODES.values()}:
        raise _unsupported(folder, f"the pooling {min(others)}")
    return modes


def _steps(folder: Path, modules: list[encoders.Module]) -> tuple[Step, ...]:
    steps = []
    for at, module in enumerate(modules):
        kind = _kind(module)
        if kind not in {0: ["Transformer"], 1: ["Pooling"]}.get(at, ["Dense", "Normalize"]):
            raise _unsupported(folder, f"the module {kind}")
        if kind == "Dense":
            steps.append(Step(module.path, _activation(folder, module)))
        elif kind == "Normalize" and module is not modules[-1]:  # every vector is, in the end
            steps.append(Step())
    return tuple(steps)


def _activation(folder: Path, dense: encoders.Module) -> str:
    settings = _module_settings(folder, dense)
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    ends = {settings.get(f"module_{end}_name") for end in ("input", "output")}
    if activation not in ACTIVATIONS:
        raise _unsupported(folder, f"a Dense layer with {activation}")
    if settings.get("use_residual") or ends - {None, "sentence_embedding"}:
        raise _unsupported(
            folder, "a Dense layer with a residual, or on other vectors than the text's"
        )
    if not (folder / dense.path / encoders.TORCH_FILE).is_file():
        raise _unsupported(folder, f"a Dense layer without {dense.path}/{encoders.TORCH_FILE}")
    return activation


def _module_settings(folder: Path, module: encoders.Module) -> dict[str, Any]:
    if not (settings := read_settings(folder / module.path / encoders.CONFIG_FILE)):
        raise _unsupported(folder, f"a module without {module.path}/{encoders.CONFIG_FILE}")
    return settings


def _dense(folder: Path, activation: str) -> Layer:
    import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)

    stored = safetensors.numpy.load_file(folder / encoders.TORCH_FILE)
    tensors = {name: tensor.astype(np.float32) for name, tensor in stored.items()}
    weight, bias = tensors["linear.weight"], tensors.get("linear.bias", 0)
    return lambda vector: ACTIVATIONS[activation](weight @ vector + bias)


def _unsupported(folder: Path, what: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"the embedder in {folder} has {what}, which is not supported: use another --embedder"
    )
