"""What the loop needs of a kind of training."""

from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn
from torch.utils.data import Dataset

from statecache.model.folder import Model
from statecache.settings import Values
from statecache.train.memory import Estimate
from statecache.train.validation import Validation


class Learner(Protocol):
    base: Model  # what it starts from

    def learning(self) -> dict[str, nn.Parameter]: ...

    def write(self, folder: Path, settings: Values) -> None:
        """As a model, with the recipe's `settings`."""


class Course(Protocol):
    data_digest: str

    @property
    def student(self) -> Learner: ...

    @property
    def batches(self) -> Dataset[Any]:
        """Number n depends on the seed and n alone, so a run resumes exactly."""

    def memory(self) -> Estimate: ...

    def add_gradients(self, batch: Any) -> Tensor:
        """Returns the loss of the answers."""

    def validate(self, step: int) -> Validation | None:
        """None if nothing is held out."""
