"""Reading chunks in batches that fit the device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, islice
from typing import TypeVar

import torch

from statecache.arrays import Tokens
from statecache.errors import StatecacheError

Result = TypeVar("Result")


def in_batches(
    read: Callable[[list[Tokens]], Result],
    chunks: Iterable[Tokens],
    most_chunks: int,
    most_tokens: int,
    release_memory: Callable[[], bool],
) -> Iterator[Result]:
    """`read` of each batch, in order. `most_tokens` counts padding; one chunk may exceed it.

    When memory runs out and `release_memory` says that it had none, batches are halved for good.
    """
    source, waiting = iter(chunks), list[Tokens]()
    while True:
        waiting += islice(source, max(0, most_chunks - len(waiting)))
        if not waiting:
            return
        batch = _longest_run(waiting[:most_chunks], most_tokens)
        try:
            result = read(batch)
        except torch.OutOfMemoryError as error:
            if release_memory():
                continue
            if len(batch) == 1:
                raise _no_room(f"even one chunk of {len(batch[0])} tokens") from error
            most_chunks = len(batch) // 2
        else:
            del waiting[: len(batch)]
            yield result


def _longest_run(chunks: list[Tokens], most_tokens: int) -> list[Tokens]:
    widths = accumulate(map(len, chunks), max)
    fitting = sum(count * width <= most_tokens for count, width in enumerate(widths, 1))
    return chunks[: max(1, fitting)]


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
