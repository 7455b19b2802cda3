"""The learned part of weighted souping, as it lies in a model's folder.

A weigher reads summaries: the last token's residual after the final block, before the final norm.
A router may have a lexical term too (query/routing.py). A weigher is no part of the model's digest,
so training one on a frozen model leaves every store valid.
"""

from pathlib import Path
from typing import Any, Generic, NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from statecache.arrays import Floats
from statecache.errors import ModelError
from statecache.files import write_file
from statecache.model.state import Array

WEIGHER_FILE = "weigher.safetensors"
KEY_WIDTH = 128
_LEXICAL = "lexical."
_HALVED = ("lexical.chunk", "lexical.question")  # most of the file, so they are kept in float16
_REMEDY = "fetch the model again, or train its weigher anew"


class Router(NamedTuple, Generic[Array]):
    chunk: Array  # (width, d_model)
    question: Array  # (width, d_model)
    gamma: Array  # ()


class Weigher(NamedTuple):
    router: Router[Floats] | None = None  # of width KEY_WIDTH
    static: Floats | None = None  # (d_model,)
    lexical: Router[Floats] | None = None  # of width d_model; its logits are added to the router's


def read_weigher(folder: Path, d_model: int) -> Weigher:
    """All parts are None if the folder has no weigher."""
    path = folder / WEIGHER_FILE
    try:
        tensors = safetensors.numpy.load(path.read_bytes())
    except FileNotFoundError:
        return Weigher()
    except (OSError, SafetensorError, KeyError, TypeError) as error:  # the last two: odd dtypes
        raise ModelError(f"cannot read {path} ({error}): {_REMEDY}") from error

    for name in _HALVED:
        if name in tensors and tensors[name].dtype == np.float16:
            tensors[name] = tensors[name].astype(np.float32)
    narrow, square = (KEY_WIDTH, d_model), (d_model, d_model)
    router = _named(Router(narrow, narrow, ()))
    lexical = _named(Router(square, square, ()), _LEXICAL)
    shapes = {**router, **lexical, "static": (d_model,)}
    if not tensors or tensors.keys() - {"static"} not in (set(), {*router}, {*router, *lexical}):
        raise ModelError(
            f"{path} holds {', '.join(sorted(tensors)) or 'nothing'}, but a weigher is chunk, "
            f"question and gamma, perhaps with their lexical twins, or static, or both: {_REMEDY}"
        )
    for name, tensor in tensors.items():
        if tensor.dtype != np.float32 or tensor.shape != shapes[name]:
            raise ModelError(
                f"{name} in {path} is {tensor.dtype} {tensor.shape}, but this model needs "
                f"float32 {shapes[name]}: {_REMEDY}"
            )
        if not np.isfinite(tensor).all():
            raise ModelError(f"{name} in {path} is not finite: {_REMEDY}")
    of_summaries, of_embeddings = (
        Router(*(tensors[name] for name in names)) if names.keys() <= tensors.keys() else None
        for names in (router, lexical)
    )
    return Weigher(of_summaries, tensors.get("static"), of_embeddings)


def write_weigher(folder: Path, weigher: Weigher) -> None:
    """An empty weigher leaves no file."""
    tensors = _named(weigher.router) | _named(weigher.lexical, _LEXICAL)
    if weigher.static is not None:
        tensors["static"] = weigher.static
    if not tensors:
        (folder / WEIGHER_FILE).unlink(missing_ok=True)
        return
    arrays = {
        name: np.array(tensor, np.float16 if name in _HALVED else np.float32, order="C")
        for name, tensor in tensors.items()
    }
    write_file(folder / WEIGHER_FILE, safetensors.numpy.save(arrays))


def _named(router: Router[Any] | None, prefix: str = "") -> dict[str, Any]:
    return {prefix + name: part for name, part in router._asdict().items()} if router else {}
