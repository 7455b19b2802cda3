"""The model that is trained: a language model, in full or through LoRA, and its weighers."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from statecache.compose.relevance import router_logits, static_logits
from statecache.engine.nn.model import LanguageModel, by_layer
from statecache.errors import UsageError
from statecache.model.folder import Model, write_model
from statecache.model.weigher import KEY_WIDTH, Router, Weigher, read_weigher, write_weigher
from statecache.settings import Values
from statecache.train.recipe import Lora, Recipe
from statecache.train.task import Trainable, TrainingArguments

INITIAL_GAMMA, MAX_GAMMA = 14.0, 100.0  # the router's inverse temperature
PROBE_TOKENS = 64  # one block of the scan
LOGIT_BYTES = 3 * 4  # a float32 logit, its log-softmax, and a gradient


class TrainableModel(Trainable):
    def __init__(self, base: Model, recipe: Recipe, args: TrainingArguments) -> None:
        if base.reader:
            raise UsageError(f'{base.name} is a reader: its recipe needs objective = "reader"')
        self.base, self._tune = base, recipe.tune
        torch.manual_seed(recipe.seed)
        self.lm = LanguageModel.load(base.weights, args.device, args.weights_dtype(recipe.tune))
        self.lm.requires_grad_(recipe.tune == "full")
        if not recipe.optimiser.embedding_rate:  # their gradient is the most expensive of all
            self.lm.backbone.embeddings.requires_grad_(False)
        layers = self.lm.backbone.layers
        if recipe.tune == "lora":
            for name, module in [*layers.named_modules()]:
                # Mamba-1's dt_proj is of low rank itself.
                if isinstance(module, nn.Linear) and not name.endswith("dt_proj"):
                    layers.set_submodule(name, LoraLinear(module, recipe.lora))
        if recipe.compile:  # for the batches that ragged.py does not take
            for block in layers:
                block.compile(dynamic=False)
        self.weight_bytes = sum(parameter.nbytes for parameter in self.lm.parameters())
        self._weigher = read_weigher(base.weights.folder, base.config.d_model)
        self.weighers = Weighers(recipe.weighers.kinds, base.config.d_model, self._weigher)
        self.weighers.to(args.device)

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        named = [*self.lm.named_parameters(), *self.weighers.named_parameters("weighers")]
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def autocast(self) -> torch.autocast:
        """bf16 products on a GPU, and for bf16 weights anywhere."""
        enabled = self.lm.device.type == "cuda" or self.lm.head.dtype == torch.bfloat16
        # Activation checkpointing cannot use cached casts.
        return torch.autocast(self.lm.device.type, torch.bfloat16, enabled, cache_enabled=False)

    def bytes_per_token(self) -> tuple[int, int]:
        """Saved for the backward pass: by the blocks, as measured on one, and by the logits."""
        lm = self.lm
        block, device, start = lm.backbone.layers[0], lm.device, lm.zero_memory(1)
        memories = [next(by_layer(start[kind])) for kind in lm.config.blocks[0].attends]
        weights = {parameter.untyped_storage().data_ptr() for parameter in block.parameters()}
        saved: dict[int, int] = {}

        def count(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in weights:
                saved[storage.data_ptr()] = storage.nbytes()
            return tensor.detach()  # keeps its address taken, with no cycle through the graph

        residual = torch.ones(1, PROBE_TOKENS, lm.config.d_model, device=device, requires_grad=True)
        frame = lm.frame(torch.tensor([PROBE_TOKENS], device=device), PROBE_TOKENS, start)
        with self.autocast(), torch.autograd.graph.saved_tensors_hooks(count, lambda it: it):
            block(residual, frame, [[part.clone() for part in it] for it in memories], True)
        blocks = sum(saved.values()) * lm.config.layers // PROBE_TOKENS
        return blocks, LOGIT_BYTES * lm.config.vocab_size

    @torch.no_grad()
    def save(self, folder: Path, settings: Values) -> None:
        """What has changed is rounded to fp16, with LoRA merged. The rest stays exact."""
        base, trained = self.base, self.trainable_parameters()
        modules = dict(self.lm.named_modules())
        tensors: dict[str, NDArray[Any]] = {}
        for name in base.config.tensor_shapes():
            if name in trained:
                tensors[name] = trained[name].half().cpu().numpy()
            elif isinstance(lora := modules.get(name.removesuffix(".weight")), LoraLinear):
                change = (lora.scale * lora.up @ lora.down).cpu().numpy()
                tensors[name] = (base.weights[name] + change).astype(np.float16)
            else:
                exact = base.weights[name]
                halved = exact.astype(np.float16)
                tensors[name] = halved if np.array_equal(halved, exact) else exact
        # A weigher that was not tuned along with the model no longer fits its summaries.
        kept = self._weigher if self._tune == "weighers" else Weigher()
        write_weigher(folder, self.weighers.export(kept))
        write_model(folder, base.config, tensors, base.tokenizer, {**base.settings, **settings})


class LoraLinear(nn.Module):
    """LoRA (Hu et al., 2021), written out because peft refuses Mamba's out_proj."""

    def __init__(self, base: nn.Linear, config: Lora) -> None:
        super().__init__()
        rows, columns = (weight := base.weight).shape
        self.weight, self.bias, self.scale = weight, base.bias, config.alpha / config.rank
        down = torch.randn(config.rank, columns) / columns**0.5  # on the CPU, so seeds carry over
        self.down = nn.Parameter(down.to(weight.device))
        self.up = nn.Parameter(torch.zeros(rows, config.rank, device=weight.device))

    def forward(self, x: Tensor) -> Tensor:
        change = F.linear(self.scale * F.linear(x, self.down), self.up)
        return F.linear(x, self.weight, self.bias) + change


class Weighers(nn.Module):
    """The static weigher and the router (weighted state souping, Tong et al., 2026)."""

    def __init__(self, kinds: Collection[str], d_model: int, start: Weigher) -> None:
        """Only `kinds` are trained. Each starts from its part of `start`, if there is one."""
        super().__init__()
        shared = (torch.randn(KEY_WIDTH, d_model) / d_model**0.5).numpy()
        router = start.router or Router(shared, shared, np.array(INITIAL_GAMMA, np.float32))
        static = np.zeros(d_model, np.float32) if start.static is None else start.static
        self.kinds = kinds
        self.chunk = nn.Parameter(torch.tensor(router.chunk), "router" in kinds)
        self.question = nn.Parameter(torch.tensor(router.question), "router" in kinds)
        self.log_gamma = nn.Parameter(torch.tensor(math.log(router.gamma)), "router" in kinds)
        self.static = nn.Parameter(torch.tensor(static), "static" in kinds)

    def forward(self, chunk_summaries: Tensor, question_summaries: Tensor | None) -> Tensor:
        """The router's logits, or without questions the static ones, (pool_size, questions)."""
        with torch.autocast(self.static.device.type, enabled=False):  # gamma magnifies rounding
            if question_summaries is None:
                return static_logits(self.static, chunk_summaries)
            return router_logits(self._router(), chunk_summaries, question_summaries)

    def export(self, others: Weigher) -> Weigher:
        """The trained kinds, with `others` for the rest."""
        router = Router(*(part.numpy(force=True) for part in self._router()))
        return others._replace(
            router=router if "router" in self.kinds else others.router,
            static=self.static.numpy(force=True) if "static" in self.kinds else others.static,
        )

    def _router(self) -> Router[Tensor]:
        return Router(self.chunk, self.question, self.log_gamma.exp().clamp(max=MAX_GAMMA))
