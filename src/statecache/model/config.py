"""A model's shape, whatever its family: pre-norm blocks of a mixer, and perhaps an MLP."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from statecache.errors import UnsupportedModelError
from statecache.model.layers import (
    AttentionLayer,
    Hybrid,
    Mamba2Layer,
    RecurrentLayer,
    Shapes,
    require_sizes,
)

Described = Mapping[str, Any]  # a config.json

EMBEDDINGS, FINAL_NORM = "backbone.embeddings.weight", "backbone.norm_f.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True, kw_only=True)
class Config:
    described: Described = field(compare=False, repr=False)  # in the transformers format
    d_model: int
    layers: int
    vocab_size: int  # rows of the embedding, which may pad the tokenizer's vocabulary
    recurrent: RecurrentLayer | None = None  # of every layer that does not attend
    attention: AttentionLayer | None = None
    attention_layers: tuple[int, ...] = ()
    d_mlp: int = 0
    norm_eps: float = 1e-5
    tied: bool = True
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of all that a block adds
    logit_scale: float = 1.0
    hybrid: Hybrid | None = None  # in a reader, whose layers all attend

    def __post_init__(self) -> None:
        require_sizes(self.d_model, self.layers, self.vocab_size, self.d_mlp or 1)

    @property
    def family(self) -> str:
        return str(self.described["model_type"])

    @property
    def recurrent_layers(self) -> int:
        return self.layers - len(self.attention_layers)

    @property
    def has_states(self) -> bool:
        """Whether a chunk leaves recurrent states, in layers or in heads."""
        return bool(self.recurrent or (self.hybrid and self.hybrid.state_heads))

    @property
    def has_mamba2(self) -> bool:
        return isinstance(self.recurrent, Mamba2Layer)

    @property
    def is_plain_mamba2(self) -> bool:
        """Some fast paths are for that alone."""
        return self.has_mamba2 and not (self.attention or self.d_mlp)

    @property
    def mamba2(self) -> Mamba2Layer:
        """For a caller that knows the recurrent layers to be of that kind."""
        assert isinstance(self.recurrent, Mamba2Layer)
        return self.recurrent

    def mixer(self, layer: int) -> RecurrentLayer | AttentionLayer:
        mixer = self.attention if layer in self.attention_layers else self.recurrent
        assert mixer
        return mixer

    def tensor_shapes(self) -> Shapes:
        """Every weight. The names are transformers' for Mamba; other families map theirs."""
        shapes: Shapes = {EMBEDDINGS: (self.vocab_size, self.d_model)}
        for layer in range(self.layers):
            mixer = self.mixer(layer).tensor_shapes(self.d_model)
            block: Shapes = {"norm.weight": (self.d_model,)}
            block |= {f"mixer.{name}": shape for name, shape in mixer.items()}
            if self.d_mlp:
                block["mlp_norm.weight"] = (self.d_model,)
                block["mlp.gate_proj.weight"] = (self.d_mlp, self.d_model)
                block["mlp.up_proj.weight"] = (self.d_mlp, self.d_model)
                block["mlp.down_proj.weight"] = (self.d_model, self.d_mlp)
            shapes |= {f"backbone.layers.{layer}.{name}": shape for name, shape in block.items()}
        shapes[FINAL_NORM] = (self.d_model,)
        return shapes if self.tied else shapes | {HEAD: shapes[EMBEDDINGS]}


def identity(value: Any) -> Any:
    """The fields that differ from their defaults, so that a new field renames no model."""
    if not is_dataclass(value):
        return value
    own = ((it, getattr(value, it.name)) for it in fields(value) if it.compare)
    return sorted((it.name, identity(given)) for it, given in own if given != it.default)


def require(described: Described, **implemented: object) -> None:
    """Each key is absent, null, or has that value."""
    for key, value in implemented.items():
        if described.get(key) not in (None, value):
            raise UnsupportedModelError(f"{key} = {described[key]!r} is not implemented")
