"""The codec `auto` for keys and values, and for a reader's states.

It takes what the int8 codec gives, and gives that back, in the attention kernel's layout. Keys are
coded with their rotation undone, or their position would hide all else that they have in common. A
reader's state is coded as the tokens that its columns stand for (compose/head_states.py).
"""

from typing import NamedTuple

import numpy as np

from statecache import kernels
from statecache.arrays import Floats, rotated
from statecache.codec.allocation import EVERY_DEPTH, allocate, column_bytes, lost_at
from statecache.codec.packing import KV_PARTS, unpack_part, with_parts
from statecache.codec.profile import TINY
from statecache.codec.transform import Basis, CodedVectors, Transform, VectorMoments
from statecache.kernels.plain import Bytes
from statecache.model.config import Config
from statecache.model.state import MIN_COUNT, Packed, kv_shape
from statecache.store.config import StateSize

PREFIX = "kv."  # of its arrays in a calibration
# A state's bytes weigh most in a short chunk, so it is there that they compete with the tokens'.
SHORT_CHUNK_TOKENS = 32


class KVProfile(NamedTuple):
    """Importances are shares of what it costs to lose a chunk altogether."""

    shape: tuple[int, int]  # (layers, kv_heads)
    frequencies: Floats  # (head_dim / 2,), of the keys' rotation
    bases: dict[str, Basis]  # of `kv`, all heads' keys and then their values; and a reader's `ssm`

    @classmethod
    def from_arrays(cls, arrays: Packed) -> "KVProfile":
        names = [name for name in ("kv", "ssm") if f"{PREFIX}{name}.mean" in arrays]
        bases = {
            name: Basis(*(arrays[f"{PREFIX}{name}.{field}"] for field in Basis._fields))
            for name in names
        }
        layers, heads = arrays[f"{PREFIX}shape"].tolist()
        return cls((layers, heads), arrays[f"{PREFIX}frequencies"], bases)

    def arrays(self) -> Packed:
        bases = {
            f"{PREFIX}{name}.{field}": array
            for name, basis in self.bases.items()
            for field, array in basis._asdict().items()
        }
        shape = np.array(self.shape, np.int64)
        return {f"{PREFIX}shape": shape, f"{PREFIX}frequencies": self.frequencies, **bases}

    def scaled(self, factors: float | Floats) -> "KVProfile":
        """With its importances times `factors`, of which there may be one for each head."""
        bases = {
            name: basis._replace(importance=(basis.importance * factors).astype(np.float32))
            for name, basis in self.bases.items()
        }
        return self._replace(bases=bases)


class KVMoments:
    def __init__(self, config: Config) -> None:
        assert config.attention
        layers, heads, *_ = kv_shape(config, 0)
        self.shape = layers, heads
        self.frequencies = np.array(config.attention.frequencies, np.float32)
        self._moments = {"kv": VectorMoments()}
        if config.hybrid and config.hybrid.state_heads:
            self._moments["ssm"] = VectorMoments(mean_by_row=True)

    def add(self, packed: Packed) -> None:
        for name, moments in self._moments.items():
            moments.add(_vectors(name, packed, self.frequencies))

    def profile(self, sensitivities: dict[str, Floats]) -> KVProfile:
        """Each is (heads, head_dim, head_dim), with keys' rotation undone."""
        bases = {name: it.basis(sensitivities[name]) for name, it in self._moments.items()}
        total = sum(basis.importance.sum(dtype=np.float64) for basis in bases.values())
        return KVProfile(self.shape, self.frequencies, bases).scaled(1 / max(float(total), TINY))


class KVCodec:
    def __init__(self, profile: KVProfile, bits: dict[str, Bytes]) -> None:
        self.profile = profile
        self._transforms = {name: Transform(it, bits[name]) for name, it in profile.bases.items()}
        self.replaces = (*KV_PARTS, "ssm") if "ssm" in profile.bases else KV_PARTS

    @classmethod
    def allocated(
        cls,
        profile: KVProfile,
        tolerance: float,
        max_bytes: int | None = None,
        tokens: int = SHORT_CHUNK_TOKENS,
    ) -> "KVCodec":
        """The smallest within `tolerance`, or the best in `max_bytes` for so many `tokens`."""
        bases = profile.bases
        rows = {name: tokens if name == "kv" else it.mean.shape[1] for name, it in bases.items()}
        costs = [
            np.tile(column_bytes(EVERY_DEPTH, rows[name]), (basis.importance.size, 1))
            for name, basis in bases.items()
        ]
        if max_bytes is not None:
            max_bytes -= sum(rows.values())  # each may be rounded up to a byte
        importance = np.concatenate([basis.importance for basis in bases.values()])
        bits = allocate(
            importance.ravel(), EVERY_DEPTH, np.concatenate(costs), tolerance, max_bytes
        ).reshape(importance.shape)
        return cls(profile, dict(zip(bases, np.split(bits, [len(bases["kv"].mean)]), strict=False)))

    @classmethod
    def from_arrays(cls, arrays: Packed) -> "KVCodec":
        profile = KVProfile.from_arrays(arrays)
        return cls(profile, {name: arrays[f"{PREFIX}{name}.bits"] for name in profile.bases})

    def arrays(self) -> Packed:
        return {**self.profile.arrays(), **{f"{PREFIX}{n}.bits": b for n, b in self.bits.items()}}

    @property
    def bits(self) -> dict[str, Bytes]:
        return {name: transform.bits for name, transform in self._transforms.items()}

    def expected_loss(self) -> float:
        bases = self.profile.bases
        return sum(float(np.vdot(bases[n].importance, lost_at(b))) for n, b in self.bits.items())

    def size(self) -> StateSize:
        """Of the parts that it makes."""
        fixed, of_one = map(self._transforms["kv"].coded_bytes, (0, 1))
        per_token = of_one - fixed
        if state := self._transforms.get("ssm"):
            heads, d_state, _ = state.basis.mean.shape
            fixed += state.coded_bytes(d_state) + 2 * heads * d_state  # the counts
        return StateSize(fixed, per_token)

    def encode(self, packed: Packed, threads: int = 1) -> Packed:
        parts = {name: it for name, it in packed.items() if not name.startswith(self.replaces)}
        if "ssm" in self._transforms:
            parts["ssm_counts"] = unpack_part(packed, "ssm")[0, :, -1:].astype(np.float16)
        for name, transform in self._transforms.items():
            coded = transform.encode(_vectors(name, packed, self.profile.frequencies), threads)
            parts |= {f"{name}_{field}": it for field, it in coded._asdict().items()}
        return with_parts(packed, parts)

    def decode(self, coded: Packed, threads: int = 1) -> Packed:
        parts, (shape, frequencies, _) = dict(coded), self.profile

        def decoded(name: str) -> Floats:
            own = CodedVectors(*(parts.pop(f"{name}_{field}") for field in CodedVectors._fields))
            return self._transforms[name].decode(own, threads)

        vectors = decoded("kv")
        tokens = vectors.shape[1]
        keys, values = vectors.reshape(2, *shape, tokens, -1)
        kernels.rotate(keys, _angles(frequencies, tokens), threads)
        exact = {"keys": keys, "values": values}
        if "ssm" in self._transforms:
            counts = parts.pop("ssm_counts").astype(np.float32)
            exact["ssm"] = np.concatenate([decoded("ssm").mT * counts, counts], 1)[None]
        for name, part in exact.items():
            parts[name], parts[f"{name}_scale"] = kernels.quantize(part, threads)
        return with_parts(coded, parts)


def unrotated(keys: Floats, frequencies: Floats) -> Floats:
    """Of one chunk, each as if it were the first."""
    return rotated(keys, -_angles(frequencies, keys.shape[-2]))


def _angles(frequencies: Floats, tokens: int) -> Floats:
    return np.arange(tokens, dtype=np.float32)[:, None] * frequencies


def _vectors(name: str, packed: Packed, frequencies: Floats) -> Floats:
    """(heads, rows, head_dim)"""
    if name == "ssm":
        [state] = unpack_part(packed, "ssm")
        return (state[:, :-1] / state[:, -1:].clip(MIN_COUNT)).mT
    keys, values = (unpack_part(packed, part) for part in KV_PARTS)
    return np.stack([unrotated(keys, frequencies), values]).reshape(-1, *keys.shape[2:])
