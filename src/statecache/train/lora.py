"""LoRA (Hu et al., 2021) on the linear maps of every block. peft refuses Mamba's out_proj."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from statecache.engine.nn.model import LanguageModel
from statecache.train.recipe import Lora


class Adapted(nn.Module):
    """A frozen linear map plus one of low rank, which starts at zero."""

    def __init__(self, weight: Tensor, plan: Lora) -> None:
        super().__init__()
        rows, columns = weight.shape
        self.weight, self.scale = weight, plan.alpha / plan.rank
        down = torch.randn(plan.rank, columns) / columns**0.5  # on the CPU, for one seed's sake
        self.down = nn.Parameter(down.to(weight.device))
        self.up = nn.Parameter(torch.zeros(rows, plan.rank, device=weight.device))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight) + F.linear(self.scale * F.linear(x, self.down), self.up)


def add_adapters(model: LanguageModel, plan: Lora) -> None:
    """Mamba-1's dt_proj is left out: it has a bias, and is of low rank itself."""
    for name, module in [*model.backbone.layers.named_modules()]:
        if isinstance(module, nn.Linear) and not name.endswith("dt_proj"):
            model.backbone.layers.set_submodule(name, Adapted(module.weight, plan))


def adapters(model: LanguageModel) -> dict[str, Adapted]:
    """By the name of the weight that each is to be merged into."""
    return {f"{name}.weight": m for name, m in model.named_modules() if isinstance(m, Adapted)}
