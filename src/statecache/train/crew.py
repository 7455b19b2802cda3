"""Sharing a step's batches among processes: a small model keeps two threads of one half idle."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import cast

import torch
from torch import Tensor, nn

from statecache.errors import StatecacheError

Work = Callable[[int], Tensor]  # adds the gradients of the batch of that number; returns its loss


@contextmanager
def crew(
    work: Work, parameters: Sequence[nn.Parameter], size: int
) -> Iterator[Callable[[range], list[Tensor]]]:
    """A function that does `work` for some numbers, in `size` processes of one thread each."""
    own = [cast(Tensor, parameter.grad) for parameter in parameters]
    for parameter in parameters:
        parameter.data.share_memory_()
    context, hands = multiprocessing.get_context("fork"), []
    lines: list[Connection] = []
    for _ in range(size):
        near, far = context.Pipe()
        lines.append(near)
        gradients = [torch.zeros_like(gradient).share_memory_() for gradient in own]
        arguments = far, lines, work, parameters, gradients
        process = context.Process(target=_serve, args=arguments, daemon=True)
        process.start()
        far.close()
        hands.append((process, gradients))

    def share(numbers: range) -> list[Tensor]:
        try:
            for at, line in enumerate(lines):
                line.send(numbers[at::size])
            replies = [line.recv() for line in lines]
        except (EOFError, OSError) as error:
            raise StatecacheError(
                "a training process died, perhaps for want of memory: try --threads 1"
            ) from error
        for reply, (_, gradients) in zip(replies, hands, strict=True):
            if isinstance(reply, Exception):
                raise reply
            torch._foreach_add_(own, gradients)
            torch._foreach_zero_(gradients)
        return [torch.tensor(loss) for reply in replies for loss in reply]

    try:
        yield share
    finally:
        for process, _ in hands:
            process.kill()
            process.join()


def _serve(
    line: Connection,
    inherited: Sequence[Connection],
    work: Work,
    parameters: Sequence[nn.Parameter],
    gradients: Sequence[Tensor],
) -> None:
    for other in inherited:  # so that the line goes dead with the parent
        other.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    with suppress(EOFError, OSError):
        while True:
            numbers = line.recv()
            try:
                line.send([work(number).item() for number in numbers])
            except Exception as error:  # for the parent to raise
                line.send(error)
