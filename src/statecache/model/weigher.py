"""The learned part of weighted souping, as it lies in a model's folder.

A weigher reads summaries: the last token's residual after the final block, before the final norm.
It is no part of the model's digest, so training one on a frozen model leaves every store valid.
"""

from pathlib import Path
from typing import Generic, NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from statecache.arrays import Floats
from statecache.errors import ModelError
from statecache.files import write_file
from statecache.model.state import Array

WEIGHER_FILE = "weigher.safetensors"
KEY_WIDTH = 128
_REMEDY = "fetch the model again, or train its weigher anew"


class Router(NamedTuple, Generic[Array]):
    chunk: Array  # (KEY_WIDTH, d_model)
    question: Array  # (KEY_WIDTH, d_model)
    gamma: Array  # ()


class Weigher(NamedTuple):
    router: Router[Floats] | None = None
    static: Floats | None = None  # (d_model,)


def read_weigher(folder: Path, d_model: int) -> Weigher:
    """Both parts are None if the folder has no weigher."""
    path = folder / WEIGHER_FILE
    try:
        tensors = safetensors.numpy.load(path.read_bytes())
    except FileNotFoundError:
        return Weigher()
    except (OSError, SafetensorError, KeyError, TypeError) as error:  # the last two: odd dtypes
        raise ModelError(f"cannot read {path} ({error}): {_REMEDY}") from error

    projection = (KEY_WIDTH, d_model)
    shapes = {"chunk": projection, "question": projection, "gamma": (), "static": (d_model,)}
    if set(tensors) not in ({"static"}, set(Router._fields), set(shapes)):
        raise ModelError(
            f"{path} holds {', '.join(sorted(tensors)) or 'nothing'}, but a weigher is chunk, "
            f"question and gamma, or static, or all four: {_REMEDY}"
        )
    for name, tensor in tensors.items():
        if tensor.dtype != np.float32 or tensor.shape != shapes[name]:
            raise ModelError(
                f"{name} in {path} is {tensor.dtype} {tensor.shape}, but this model needs "
                f"float32 {shapes[name]}: {_REMEDY}"
            )
        if not np.isfinite(tensor).all():
            raise ModelError(f"{name} in {path} is not finite: {_REMEDY}")
    static = tensors.pop("static", None)
    return Weigher(Router(**tensors) if tensors else None, static)


def write_weigher(folder: Path, weigher: Weigher) -> None:
    """An empty weigher leaves no file."""
    tensors = weigher.router._asdict() if weigher.router else {}
    if weigher.static is not None:
        tensors["static"] = weigher.static
    if not tensors:
        (folder / WEIGHER_FILE).unlink(missing_ok=True)
        return
    arrays = {name: np.array(tensor, np.float32, order="C") for name, tensor in tensors.items()}
    write_file(folder / WEIGHER_FILE, safetensors.numpy.save(arrays))
