"""What is being trained: a model, in whole or in part, and its weighers."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from statecache.engine.nn.model import LanguageModel
from statecache.errors import UsageError
from statecache.model.folder import Model, write_model
from statecache.model.weigher import Weigher, read_weigher, write_weigher
from statecache.settings import Precision, Values
from statecache.train.lora import adapters, add_adapters
from statecache.train.recipe import Recipe
from statecache.train.weighers import Weighers


class Machine(NamedTuple):
    device: str
    precision: Precision | None = None

    def weights_dtype(self, tune: str) -> torch.dtype:
        """Frozen weights need no fine steps. Only some CPUs multiply bf16 quickly."""
        if self.precision == "int8" or (self.precision, tune) == ("bf16", "full"):
            raise UsageError('train takes --precision fp32, or bf16 with tune = "lora"')
        default = "fp32" if self.device == "cpu" or tune == "full" else "bf16"
        return torch.bfloat16 if (self.precision or default) == "bf16" else torch.float32


class Student:
    def __init__(self, base: Model, recipe: Recipe, machine: Machine) -> None:
        if base.reader:
            raise UsageError(f'{base.name} is a reader: its recipe needs objective = "reader"')
        self.base, self._tune, device = base, recipe.tune, machine.device
        torch.manual_seed(recipe.seed)
        self.model = LanguageModel.load(base.weights, device, machine.weights_dtype(recipe.tune))
        self.model.requires_grad_(recipe.tune == "full")
        if not recipe.optimiser.embedding_rate:  # their gradient is the dearest of all
            self.model.backbone.embeddings.requires_grad_(False)
        if recipe.tune == "lora":
            add_adapters(self.model, recipe.lora)
        self._weigher = read_weigher(base.weights.folder, base.config.d_model)
        self.weighers = Weighers(recipe.weighers.kinds, base.config.d_model, self._weigher)
        self.weighers.to(device)
        if recipe.compile:  # for the batches that are not read raggedly
            for block in self.model.backbone.layers:
                block.compile(dynamic=False)

    def learning(self) -> dict[str, nn.Parameter]:
        named = [*self.model.named_parameters(), *self.weighers.named_parameters("weighers")]
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def write(self, folder: Path, settings: Values) -> None:
        settings = {**self.base.settings, **settings}
        # A weigher that was not tuned along with the model no longer understands its summaries.
        kept = self._weigher if self._tune == "weighers" else Weigher()
        write_weigher(folder, self.weighers.export(kept))
        write_model(folder, self.base.config, self._tensors(), self.base.tokenizer, settings)

    @torch.no_grad()
    def _tensors(self) -> dict[str, NDArray[Any]]:
        """What has changed is rounded to fp16. The rest keeps its exact values."""
        learning, adapted = self.learning(), adapters(self.model)
        tensors: dict[str, NDArray[Any]] = {}
        for name in self.base.config.tensor_shapes():
            if name in learning:
                tensors[name] = learning[name].half().cpu().numpy()
            elif adapter := adapted.get(name):
                change = (adapter.scale * adapter.up @ adapter.down).cpu().numpy()
                tensors[name] = (self.base.weights[name] + change).astype(np.float16)
            else:
                exact = self.base.weights[name]
                halved = exact.astype(np.float16)
                tensors[name] = halved if np.array_equal(halved, exact) else exact
        return tensors
