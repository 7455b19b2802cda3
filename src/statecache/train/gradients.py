"""Adding a batch's gradients to the parameters': plainly, or by replaying a CUDA graph."""

from dataclasses import dataclass

import torch
from torch import Tensor

from statecache.train.batches import Batch
from statecache.train.objective import Objective


@dataclass(frozen=True)
class Plain:
    objective: Objective

    def __call__(self, batch: Batch) -> Tensor:
        """Returns the loss of the answers."""
        losses = self.objective(batch)
        if losses.total.requires_grad:  # a small pool teaches a frozen model's weigher nothing
            (losses.total / self.objective.recipe.accumulate).backward()
        return losses.answer.detach()


class Replayed:
    """The same, recorded once for each shape of batch.

    A small model's step is thousands of kernels, which take longer to launch than to run. The
    gradients must stay where they are: zero them, and never set them to None.
    """

    def __init__(self, objective: Objective) -> None:
        self._plain, self._device = Plain(objective), objective.device
        self._stream = torch.cuda.Stream(self._device)
        self._memory = torch.cuda.graph_pool_handle()  # shared, as graphs run one at a time
        self._recorded: dict[
            tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, Batch, Tensor]
        ] = {}

    def __call__(self, batch: Batch) -> Tensor:
        shapes = tuple(tensor.shape for tensor in batch[:-1])
        if shapes not in self._recorded:
            return self._run_and_record(batch, shapes)
        graph, inputs, loss = self._recorded[shapes]
        for kept, tensor in zip(inputs[:-1], batch[:-1], strict=True):
            kept.copy_(tensor, non_blocking=True)
        graph.replay()
        return loss.clone()

    def _run_and_record(self, batch: Batch, shapes: tuple[torch.Size, ...]) -> Tensor:
        inputs = batch.to(self._device)
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):  # compiles whatever it needs; recording runs nothing
            loss = self._plain(inputs)
        graph = torch.cuda.CUDAGraph()
        # Only this thread is watched, as the data loader's goes on pinning memory.
        with torch.cuda.graph(graph, self._memory, self._stream, "thread_local"):
            self._recorded[shapes] = graph, inputs, self._plain(inputs)
        return loss


def can_replay(objective: Objective) -> bool:
    """A graph cannot wait for the host, as the other compositions and a prefix's upload do."""
    settings = objective.settings
    return (
        objective.device.type == "cuda"
        and objective.model.config.is_plain_mamba2
        and not (objective.prefix or objective.recipe.chunks_at_once or settings.normalise)
        and not objective.recipe.span_loss  # its shapes change with every batch
        and settings.compose in ("picaso-r", "soup", "sum")
        and settings.weighting in ("uniform", "retriever")
    )
