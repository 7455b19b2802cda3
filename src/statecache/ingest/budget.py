"""The time limit of a run, `--max-time`."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

Job = TypeVar("Job")


class Budget:
    """Every run does at least one job, so that repeated short runs always finish."""

    def __init__(self, seconds: float = math.inf) -> None:
        self._deadline, self._has_worked = time.monotonic() + seconds, False
        self.ran_out = False  # a job was turned away

    def note_work(self) -> None:
        self._has_worked = True

    def is_spent(self) -> bool:
        """Ask only when there is a job to do."""
        self.ran_out |= self._has_worked and time.monotonic() >= self._deadline
        return self.ran_out

    def allow(self, jobs: Iterable[Job]) -> Iterator[Job]:
        for job in jobs:
            if self.is_spent():
                return
            self.note_work()
            yield job
