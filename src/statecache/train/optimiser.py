"""Muon for the projections, AdamW for the rest, and the schedule of both."""

from collections.abc import Mapping

import torch
from torch import Tensor

from statecache.engine.nn.mamba2 import Mamba2
from statecache.train import recipe
from statecache.train.muon import Muon


class Optimiser:
    def __init__(self, model: Mamba2, plan: recipe.Optimiser, steps: int) -> None:
        self._plan, self._steps = plan, steps
        self._named = dict(model.named_parameters())
        matrices = [p for name, p in self._named.items() if "_proj." in name]
        tables = [p for name, p in self._named.items() if p.ndim == 2 and "_proj." not in name]
        vectors = [p for p in self._named.values() if p.ndim != 2]
        self._muon = Muon(matrices, plan.weight_decay)
        self._adam = torch.optim.AdamW(
            [{"params": tables}, {"params": vectors}], betas=(0.9, 0.99), weight_decay=0, fused=True
        )

    def step(self, step: int) -> None:
        plan = self._plan
        warmup = (step + 1) / (plan.warmup_steps + 1)
        cooldown = (self._steps - step) / max(1, plan.cooldown_share * self._steps)
        groups = self._muon.param_groups + self._adam.param_groups
        rates = [plan.matrix_rate] * (len(groups) - 2) + [plan.embedding_rate, plan.vector_rate]
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate * min(1, warmup, cooldown)
        torch.nn.utils.clip_grad_norm_(self._named.values(), 1.0)
        for optimiser in (self._muon, self._adam):
            optimiser.step()
            optimiser.zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        """All that a run needs to go on: the weights, and what the optimisers know of each."""
        moments = self._muon.state | self._adam.state
        return {name: parameter.detach() for name, parameter in self._named.items()} | {
            f"{name}:{kind}": tensor
            for name, parameter in self._named.items()
            for kind, tensor in moments.get(parameter, {}).items()
        }

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            name, _, kind = key.partition(":")
            parameter = self._named[name]
            if kind:
                owner = self._muon if "_proj." in name else self._adam
                owner.state[parameter][kind] = tensor.to(parameter.device)
            else:
                parameter.data.copy_(tensor)
