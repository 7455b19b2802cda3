"""Reading chunks in batches that fit the device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import torch

from statecache.engine.interface import Tokens
from statecache.errors import StatecacheError

Result = TypeVar("Result")


@dataclass
class Batcher:
    """Running out of memory halves `most_chunks` for good."""

    most_chunks: int
    most_tokens: int  # counting the padding; one chunk may be longer
    release_memory: Callable[[], bool]  # says whether there was any to release

    def map(
        self, read: Callable[[list[Tokens]], Result], chunks: Iterable[Tokens]
    ) -> Iterator[Result]:
        """`read` of each batch, in order."""
        source, waiting = iter(chunks), list[Tokens]()
        while True:
            waiting.extend(islice(source, max(0, self.most_chunks - len(waiting))))
            if not waiting:
                return
            batch = self._first_batch(waiting)
            try:
                result = read(batch)
            except torch.OutOfMemoryError as error:
                if self.release_memory():
                    continue
                if len(batch) == 1:
                    raise _no_room(f"even one chunk of {len(batch[0])} tokens") from error
                self.most_chunks = len(batch) // 2
            else:
                del waiting[: len(batch)]
                yield result

    def _first_batch(self, waiting: list[Tokens]) -> list[Tokens]:
        batch: list[Tokens] = []
        longest = 0
        for chunk in waiting[: self.most_chunks]:
            longest = max(longest, len(chunk))
            if batch and (len(batch) + 1) * longest > self.most_tokens:
                break
            batch.append(chunk)
        return batch


@contextmanager
def needing_room_for(what: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise _no_room(what) from error


def _no_room(what: str) -> StatecacheError:
    return StatecacheError(
        f"the GPU has no room for {what}: stop what else is using it, or use --device cpu"
    )
