"""The codec `auto` as a whole. Each kind of memory has its own part, and without one is int8.

A model's file holds profiles. A store holds them with the bits that its settings gave each column.
"""

from typing import NamedTuple

import numpy as np
import safetensors.numpy

from statecache.codec.calibration import Calibration
from statecache.codec.kv import PREFIX, KVCodec, KVProfile
from statecache.codec.packing import packed_bytes
from statecache.codec.profile import STORED_IMPORTANCE, Profile
from statecache.errors import ModelError
from statecache.files import digest
from statecache.model.config import Config
from statecache.model.folder import CALIBRATION_FILE, Model
from statecache.model.state import Packed
from statecache.model.tokenizer import Prompts
from statecache.store.config import StateSize

_HAS_KV = f"{PREFIX}frequencies"


class Auto(NamedTuple):
    recurrent: Calibration | None = None
    kv: KVCodec | None = None

    @classmethod
    def from_bytes(cls, data: bytes | None) -> "Auto":
        arrays = safetensors.numpy.load(data) if data else {}
        return cls(
            Calibration.from_arrays(arrays) if STORED_IMPORTANCE in arrays else None,
            KVCodec.from_arrays(arrays) if _HAS_KV in arrays else None,
        )

    def to_bytes(self) -> bytes | None:
        return _saved(*(part.arrays() for part in self if part)) if any(self) else None

    def packed_bytes(self, config: Config) -> StateSize:
        codecs = [codec for codec in self if codec]
        rest = packed_bytes(config, "int8", [part for it in codecs for part in it.replaces])
        return StateSize(*map(sum, zip(rest, *(it.size() for it in codecs), strict=True)))


class Profiles(NamedTuple):
    recurrent: Profile | None = None
    kv: KVProfile | None = None

    @classmethod
    def of_model(cls, model: Model, prompts: Prompts) -> "Profiles":
        """From its file, if that was made for these weights, prefix and separator."""
        if not (path := model.folder / CALIBRATION_FILE).is_file():
            return cls()
        try:
            arrays = safetensors.numpy.load(path.read_bytes())
            if not np.array_equal(arrays["made_for"], _identity(model, prompts)):
                return cls()
            return cls(
                Profile.from_arrays(arrays) if model.config.has_mamba2 else None,
                KVProfile.from_arrays(arrays) if _HAS_KV in arrays else None,
            )
        except (safetensors.SafetensorError, KeyError) as error:
            raise ModelError(
                f"{path} is not a calibration ({error}): delete it, or use --codec int8"
            ) from error

    def to_bytes(self, model: Model, prompts: Prompts) -> bytes:
        made_for = {"made_for": _identity(model, prompts)}
        return _saved(made_for, *(part.arrays() for part in self if part))


def why_unsuited(model: Model, prompts: Prompts) -> str | None:
    """What a model lacks, if `auto` can be no more than int8 for it."""
    if model.reader and not Profiles.of_model(model, prompts).kv:
        return "no calibration for this prefix and separator"
    config = model.config
    return None if config.has_mamba2 or config.attention else "no Mamba-2 or attention layers"


def _identity(model: Model, prompts: Prompts) -> np.typing.NDArray[np.uint8]:
    name = digest(model.digest, prompts.prefix, prompts.separator)
    return np.frombuffer(bytes.fromhex(name), np.uint8)


def _saved(*parts: Packed) -> bytes:
    return safetensors.numpy.save(
        {name: np.ascontiguousarray(array) for part in parts for name, array in part.items()}
    )
