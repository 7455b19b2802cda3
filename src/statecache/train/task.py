"""What the loop needs of a training task: a model, a dataset and a loss."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import msgspec
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from statecache.errors import UsageError
from statecache.model.folder import Model
from statecache.progress import SILENT, Reporter, human_bytes
from statecache.settings import Precision, Values
from statecache.train.recipe import ReaderRecipe, Recipe

VALIDATION_BATCHES = 16

Batch = TypeVar("Batch")


class TrainingArguments(NamedTuple):
    """What a run is given besides its recipe."""

    data: Path
    device: str = "cpu"
    threads: int = 1
    precision: Precision | None = None
    reporter: Reporter = SILENT

    def weights_dtype(self, tune: str) -> torch.dtype:
        """Frozen weights can be bf16, but only some CPUs multiply it quickly."""
        if self.precision == "int8" or (self.precision, tune) == ("bf16", "full"):
            raise UsageError('train takes --precision fp32, or bf16 with tune = "lora"')
        default = "fp32" if self.device == "cpu" or tune == "full" else "bf16"
        return torch.bfloat16 if (self.precision or default) == "bf16" else torch.float32


class Validation(msgspec.Struct):
    step: int
    loss: float  # per answer token; for a reader, of the pointer
    exact: float  # the share of answers whose every token was the likeliest, or of right pointers


class MemoryEstimate(NamedTuple):
    """In bytes, for the largest pool of the recipe."""

    weights: int
    optimiser: int  # with the gradients
    activations: int

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {human_bytes(size)}" for name, size in self._asdict().items())
        return f"about {human_bytes(sum(self))} ({parts})"


class Trainable(ABC):
    base: Model  # what training starts from
    weight_bytes: int

    @abstractmethod
    def trainable_parameters(self) -> dict[str, nn.Parameter]: ...

    @abstractmethod
    def save(self, folder: Path, settings: Values) -> None:
        """As a model folder, with the recipe's `settings`."""


class Task(ABC, Generic[Batch]):
    recipe: Recipe | ReaderRecipe
    model: Trainable
    dataset: Dataset[Batch]  # batch n depends on the seed and n alone, so a run resumes exactly
    data_digest: str  # hashes the rows' reprs: renaming their classes or fields orphans checkpoints
    validation_batches: Sequence[Batch]

    @abstractmethod
    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss to minimise, and the part of it to report."""

    @abstractmethod
    def evaluate(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The values whose means are a `Validation`'s loss and exact."""

    @abstractmethod
    def activation_bytes(self) -> int: ...

    def backward(self, batch: Batch) -> Tensor:
        """Accumulate the batch's gradients, and return the loss to report."""
        total, reported = self.loss(batch)
        if total.requires_grad:  # a small pool gives a frozen model's weigher no gradient
            (total / self.recipe.accumulate).backward()
        return reported.detach()

    @torch.no_grad()
    def validate(self, step: int) -> Validation:
        losses, exact = zip(*map(self.evaluate, self.validation_batches), strict=True)
        return Validation(step, *(torch.cat(it).float().mean().item() for it in (losses, exact)))

    def memory(self) -> MemoryEstimate:
        trainable = sum(it.nbytes for it in self.model.trainable_parameters().values())
        return MemoryEstimate(self.model.weight_bytes, 3 * trainable, self.activation_bytes())

    def save(self, folder: Path) -> None:
        self.model.save(folder, self.recipe.settings)
