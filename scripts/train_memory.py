"""The memory that one training step adds as its pool grows, beside `train`'s own estimate.

python scripts/train_memory.py [MODEL]
"""

import sys
from collections.abc import Callable

import torch

from statecache.sample import SAMPLE_CORPUS
from statecache.train import recipe
from statecache.train.composition import CompositionTask
from statecache.train.task import TrainingArguments

POOLS = (4, 64)


def peak_bytes(step: Callable[[], object]) -> int:
    """The most that torch had allocated during `step`, beyond what it had before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    changes = (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]")
    allocated = peak = 0
    for change in sorted(changes, key=lambda event: event.start_ns()):
        allocated += change.nbytes()
        peak = max(peak, allocated)
    return peak


def megabytes(name: str, pool: int, chunks_at_once: int | None) -> tuple[float, float]:
    source = recipe.Source(documents=str(SAMPLE_CORPUS))
    shape = recipe.Batches(chunks=pool, questions=1, pool_sizes=(pool,))
    plan = recipe.Recipe(1, [source], name, batches=shape, chunks_at_once=chunks_at_once)
    task = CompositionTask(plan, TrainingArguments(SAMPLE_CORPUS))
    for parameter in task.model.trainable_parameters().values():
        parameter.grad = torch.zeros_like(parameter)
    batch = task.dataset[0]
    return peak_bytes(lambda: task.backward(batch)) / 1e6, task.activation_bytes() / 1e6


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "builtin"
    print("| `chunks_at_once` | chunks | measured, MB | against 4 chunks | estimated, MB |")
    print("|---|---|---|---|---|")
    for at_once in (None, 1):
        sizes = [megabytes(name, pool, at_once) for pool in POOLS]
        for pool, (measured, estimated) in zip(POOLS, sizes, strict=True):
            figures = f"{measured:,.0f} | {measured / sizes[0][0]:.2f} | {estimated:,.0f}"
            print(f"| {at_once or 'unset'} | {pool} | {figures} |")


if __name__ == "__main__":
    main()
