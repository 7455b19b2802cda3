"""Muon or AdamW for the projections, AdamW for the rest, and the schedule of all."""

from collections import defaultdict
from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn

from statecache.model.config import EMBEDDINGS, HEAD
from statecache.train import recipe
from statecache.train.held import Masks
from statecache.train.muon import Muon


class Optimiser:
    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        plan: recipe.Optimiser,
        steps: int,
        held: Masks,
    ) -> None:
        """`held` marks entries of the parameters that must keep their values."""
        self._held = [
            (
                parameter,
                torch.from_numpy(held[name]).to(parameter.device),
                parameter.detach().clone(),
            )
            for name, parameter in parameters.items()
            if name in held
        ]
        self._named, self._plan, self._steps = parameters, plan, steps
        by_kind = defaultdict(list)
        for name, parameter in parameters.items():
            by_kind[_kind(name, parameter)].append(parameter)
            parameter.grad = torch.zeros_like(parameter)  # for good, as a CUDA graph needs

        self._optimisers: list[torch.optim.Optimizer] = []
        if plan.matrices == "muon" and "matrix" in by_kind:
            muon = Muon(by_kind.pop("matrix"), plan.matrix_rate, plan.weight_decay)
            self._optimisers.append(muon)
        groups = [
            {
                "params": members,
                "lr": getattr(plan, f"{kind}_rate"),
                "weight_decay": plan.weight_decay if kind == "matrix" else 0.0,
            }
            for kind, members in by_kind.items()
        ]
        if groups:
            self._optimisers.append(torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True))
        self._peaks = [(group, group["lr"]) for o in self._optimisers for group in o.param_groups]

    def step(self, step: int) -> None:
        warmup = (step + 1) / (self._plan.warmup_steps + 1)
        cooldown = (self._steps - step) / max(1, self._plan.cooldown_share * self._steps)
        for group, peak in self._peaks:
            group["lr"] = peak * min(1, warmup, cooldown)
        for parameter, mask, _ in self._held:
            cast(Tensor, parameter.grad).masked_fill_(mask, 0)
        nn.utils.clip_grad_norm_(self._named.values(), 1.0)
        for optimiser in self._optimisers:
            optimiser.step()
            optimiser.zero_grad(set_to_none=False)
        for parameter, mask, values in self._held:  # weight decay needs no gradient
            parameter.data.copy_(values.where(mask, parameter.data))

    def tensors(self) -> dict[str, Tensor]:
        """All that a run needs to go on: the weights, and what the optimisers know of each."""
        return {name: parameter.detach() for name, parameter in self._named.items()} | {
            f"{name}:{moment}": tensor
            for name, parameter in self._named.items()
            for moment, tensor in self._owner(parameter).state.get(parameter, {}).items()
        }

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            name, _, moment = key.partition(":")
            parameter = self._named[name]
            if moment:
                self._owner(parameter).state[parameter][moment] = tensor.to(
                    parameter.device, copy=True
                )
            else:
                parameter.data.copy_(tensor)

    def _owner(self, parameter: Tensor) -> torch.optim.Optimizer:
        return next(
            optimiser
            for optimiser in self._optimisers
            for group in optimiser.param_groups
            if any(member is parameter for member in group["params"])
        )


def _kind(name: str, parameter: Tensor) -> str:
    """Which of the recipe's rates it takes."""
    if name.startswith("weighers."):
        return "weigher"
    if name in (EMBEDDINGS, HEAD):
        return "embedding"
    return "matrix" if "_proj." in name and parameter.ndim == 2 else "vector"
