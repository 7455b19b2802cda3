"""A reader's own parameters: how they are initialised, which are trained, how they are saved."""

from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from statecache.arrays import rotated
from statecache.compose.pointer import STATISTICS, SUMMARY_LOGITS, TRAITS
from statecache.files import sha256
from statecache.model.folder import Model
from statecache.model.reader import Description, HeadMemory, Pointer, write_reader
from statecache.model.weigher import read_weigher, write_weigher
from statecache.settings import Values
from statecache.train.reader.network import Heads, Network
from statecache.train.recipe import Conversion
from statecache.train.task import Trainable

POINTER_HIDDEN = 32
INITIAL_DECAY = 1e-3  # for each token
SLOW_ROTATION = 1.5  # radians over a chunk; channels that rotate faster mostly tell position
CLUSTER_ROUNDS = 5
# Gates start open. They are scaled so that they can close within some tens of steps.
GATE_START, GATE_SCALE = 2.5, 50.0


class TrainableReader(Trainable):
    """Of a reader, as a rule all but its memory is trained. Of a transformer, the heads too."""

    def __init__(
        self, base: Model, network: Network, conversion: Conversion | None, trains_memory: bool
    ) -> None:
        self.base, self.network, self._conversion = base, network, conversion
        self.trains_memory = trains_memory
        self.parameters: dict[str, nn.Parameter] = {}
        self.weight_bytes = sum(matrix.nbytes for matrix in network.matrices.values())
        self._group = network.layer.heads // network.layer.kv_heads
        self._all_heads = range(network.config.layers * network.layer.kv_heads)
        if reader := base.reader:
            for name in reader.names():
                self.parameters[name] = self._parameter(name, torch.tensor(reader[name]))

    def initialise(self, keys: Tensor, values: Tensor) -> None:
        """For a conversion, from sample keys and values of (heads, tokens, head_dim)."""
        assert self._conversion
        network, rank = self.network, self._conversion.rank
        tensors = {"gates": torch.zeros(len(keys))}
        for name, matrix in network.matrices.items():
            outputs, inputs = matrix.shape
            tensors[f"adapter.{name}.down"] = torch.randn(rank, inputs) / inputs**0.5
            tensors[f"adapter.{name}.up"] = torch.zeros(outputs, rank)
        pointer = _initial_pointer(len(keys) * self._group, network.config.d_model)
        tensors |= {f"pointer.{name}": part for name, part in pointer._asdict().items()}
        if d_state := self._conversion.d_state:
            memory, tensors["adapter.W_C"] = _initial_memory(
                keys.float().cpu(), values.float().cpu(), network.frequencies.cpu(), d_state
            )
            tensors |= {f"memory.{name}": part for name, part in memory._asdict().items()}
        self.parameters = {name: self._parameter(name, it) for name, it in tensors.items()}

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        return {name: it for name, it in self.parameters.items() if it.requires_grad}

    @property
    def memory(self) -> HeadMemory[Tensor]:
        return HeadMemory(*(self.parameters[f"memory.{name}"] for name in HeadMemory._fields))

    def pointer(self, heads: Heads) -> Pointer[Tensor]:
        pointer = Pointer[Tensor](*(self.parameters[f"pointer.{name}"] for name in Pointer._fields))
        if heads.gates is None:
            return pointer
        gates = heads.gates.repeat_interleave(self._group)[:, None]
        return pointer._replace(from_attention=gates * pointer.from_attention)

    def heads(self, hard_gates: bool = True) -> Heads:
        """In a conversion, `hard_gates` are open for the best heads, and shut for the rest."""
        if reader := self.base.reader:
            return Heads(reader.hybrid.kv_heads, reader.hybrid.state_heads)
        assert self._conversion
        if self._conversion.kv_heads == len(self._all_heads):  # there is nothing to choose
            return Heads(self._all_heads, ())
        gates = torch.sigmoid(GATE_START + GATE_SCALE * self.parameters["gates"])
        if hard_gates:
            best = self.parameters["gates"].topk(self._conversion.kv_heads).indices
            gates = torch.zeros_like(gates).index_fill(0, best, 1)
        return Heads(self._all_heads, self._all_heads if self._conversion.d_state else (), gates)

    def save(self, folder: Path, settings: Values) -> None:
        tensors = {name: tensor.detach().cpu() for name, tensor in self.parameters.items()}
        if reader := self.base.reader:
            description = replace(reader.description, confidence={})
            settings = {**self.base.settings, **settings}
            # A weigher depends on the frozen base alone.
            write_weigher(folder, read_weigher(reader.folder, self.base.config.d_model))
        else:
            description = self._convert(tensors)
        arrays = {
            name: tensor.numpy().astype(np.float16 if "_proj." in name else np.float32)
            for name, tensor in tensors.items()
        }
        write_reader(folder, description, arrays, settings)

    def _parameter(self, name: str, tensor: Tensor) -> nn.Parameter:
        is_frozen = name == "memory.unit" or (name.startswith("memory.") and not self.trains_memory)
        return nn.Parameter(tensor.contiguous().to(self.network.device), not is_frozen)

    def _convert(self, tensors: dict[str, Tensor]) -> Description:
        """Drops from `tensors` what belongs to the kind that a head has not become."""
        _, could_keep_states, chosen = self.heads()
        assert self._conversion
        gates = torch.ones_like(tensors["gates"]) if chosen is None else chosen
        del tensors["gates"]
        kv_heads = tuple(head for head in self._all_heads if gates[head])
        state_heads = tuple(head for head in could_keep_states if not gates[head])
        for name in [name for name in tensors if name.startswith(("memory.", "adapter.W_C"))]:
            tensors[name] = tensors[name][[*state_heads]]
        is_kept = gates.cpu().repeat_interleave(self._group) > 0
        tensors["pointer.from_attention"] = tensors["pointer.from_attention"][:, is_kept]
        hashes = {name: sha256(path) for name, path in self.base.files().items()}
        return Description(self.base.name, hashes, kv_heads, state_heads, self._conversion.d_state)


def _initial_pointer(heads: int, d_model: int) -> Pointer[Tensor]:
    """It points where attention goes, and to the more relevant chunk."""
    from_attention = torch.randn(STATISTICS, heads, 2 + POINTER_HIDDEN) * 0.03
    from_attention[..., :2] = 0
    from_attention[:3, :, 1] = 2 / heads
    from_traits = torch.zeros(TRAITS, 2 + POINTER_HIDDEN)
    from_traits[1, 1] = 1
    from_hidden, from_summary = (
        torch.zeros(POINTER_HIDDEN),
        torch.zeros(d_model + 1, SUMMARY_LOGITS),
    )
    return Pointer(from_attention, from_traits, from_hidden, from_summary)


def _initial_memory(
    keys: Tensor, values: Tensor, frequencies: Tensor, d_state: int, chunk_tokens: int = 256
) -> tuple[HeadMemory[Tensor], Tensor]:
    """With W_C. Each column takes one of k-means' clusters of keys, and stands in for it."""
    heads, tokens, head_dim = keys.shape
    keys = keys * (frequencies * chunk_tokens < SLOW_ROTATION).repeat(2)
    centres = keys[:, torch.randperm(tokens)[:d_state]]
    for _ in range(CLUSTER_ROUNDS):
        distances, nearest = torch.cdist(keys, centres).min(-1)
        members = nn.functional.one_hot(nearest, d_state).float()
        centres = members.mT @ keys / members.sum(1)[..., None].clamp(min=1)
    sharpness = 8 / distances.square().mean(1)[:, None].clamp(min=1e-6)
    memory = HeadMemory(
        W_B=(sharpness[..., None] * centres).mT,
        B_bias=-sharpness * centres.square().sum(-1) / 2,
        w_dt=torch.zeros(heads, head_dim),
        dt_bias=torch.ones(heads).expm1().log(),
        A_log=torch.full((heads,), INITIAL_DECAY).log(),
        unit=3 * values.square().mean((1, 2)).sqrt().clamp(min=1e-6),
    )
    return memory, rotated(centres, -chunk_tokens * frequencies)
