"""What is being trained: a model, in whole or in part, and its weighers."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from statecache.config import Values
from statecache.engine.nn.mamba2 import Mamba2
from statecache.model.folder import Model, write_model
from statecache.model.weigher import Weigher, read_weigher, write_weigher
from statecache.train.lora import adapters, add_adapters
from statecache.train.recipe import Recipe
from statecache.train.weighers import Weighers


class Student:
    def __init__(self, base: Model, recipe: Recipe, device: str) -> None:
        self._base, self._tune = base, recipe.tune
        torch.manual_seed(recipe.seed)
        halved = device != "cpu" and recipe.tune != "full"  # frozen weights need no fine steps
        self.model = Mamba2.load(base.weights, device, torch.bfloat16 if halved else torch.float32)
        self.model.requires_grad_(recipe.tune == "full")
        if not recipe.optimiser.embedding_rate:  # their gradient is the dearest of all
            self.model.backbone.embeddings.requires_grad_(False)
        if recipe.tune == "lora":
            add_adapters(self.model, recipe.lora)
        self._weigher = read_weigher(base.weights.folder, base.config.d_model)
        self.weighers = Weighers(recipe.weighers.kinds, base.config.d_model, self._weigher)
        self.weighers.to(device)

    def learning(self) -> dict[str, nn.Parameter]:
        named = [*self.model.named_parameters(), *self.weighers.named_parameters("weighers")]
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def write(self, folder: Path, settings: Values) -> None:
        # A weigher that was not tuned along with the model no longer understands its summaries.
        kept = self._weigher if self._tune == "weighers" else Weigher()
        write_weigher(folder, self.weighers.export(kept))
        write_model(folder, self._base.config, self._tensors(), self._base.tokenizer, settings)

    @torch.no_grad()
    def _tensors(self) -> dict[str, NDArray[Any]]:
        """What has changed is rounded to fp16. The rest keeps its exact values."""
        learning, adapted = self.learning(), adapters(self.model)
        tensors: dict[str, NDArray[Any]] = {}
        for name in self._base.config.tensor_shapes():
            if name in learning:
                tensors[name] = learning[name].half().cpu().numpy()
            elif adapter := adapted.get(name):
                change = (adapter.scale * adapter.up @ adapter.down).cpu().numpy()
                tensors[name] = (self._base.weights[name] + change).astype(np.float16)
            else:
                exact = self._base.weights[name]
                halved = exact.astype(np.float16)
                tensors[name] = halved if np.array_equal(halved, exact) else exact
        return tensors
