"""What the loop needs of a kind of training."""

from typing import Any, Protocol

from torch import Tensor
from torch.utils.data import Dataset

from statecache.train.memory import Estimate
from statecache.train.student import Student
from statecache.train.validation import Validation


class Course(Protocol):
    student: Student
    data_digest: str

    @property
    def batches(self) -> Dataset[Any]:
        """Number n depends on the seed and n alone, so a run resumes exactly."""

    def memory(self) -> Estimate: ...

    def add_gradients(self, batch: Any) -> Tensor:
        """Returns the loss of the answers."""

    def validate(self, step: int) -> Validation | None:
        """None if nothing is held out."""
