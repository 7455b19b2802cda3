"""The training loop."""

import gc
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from statecache.engine.plan import torch_device
from statecache.errors import StatecacheError
from statecache.files import digest
from statecache.model.folder import find_model
from statecache.model.reader import read_reader
from statecache.progress import Reporter, human_bytes
from statecache.settings import Settings
from statecache.train.choosing import Choosing
from statecache.train.composing import Composing
from statecache.train.course import Course
from statecache.train.crew import crew
from statecache.train.held import held_entries
from statecache.train.memory import device_memory
from statecache.train.optimiser import Optimiser
from statecache.train.reader.course import Answering, conversion_recipe
from statecache.train.recipe import ReaderRecipe, Recipe
from statecache.train.run_folder import RunFolder
from statecache.train.student import Machine
from statecache.train.validation import Validation

REPORT_EVERY_S = 30.0
TO_FIT = 'set chunks_at_once or tune = "lora", or smaller batches'

Batch = TypeVar("Batch")


class Trained(msgspec.Struct):
    model: str | None  # None while steps are left
    steps: int
    steps_left: int
    resumed_from: int
    seconds: float
    validation: list[Validation]


def train(
    recipe: Recipe | ReaderRecipe,
    data: Path,
    output: Path,
    settings: Settings,
    reporter: Reporter,
    max_time_s: float = math.inf,
) -> Trained:
    """Run `recipe`, or what its checkpoint in `output` leaves of it, and write the model there."""
    started = time.monotonic()
    run, machine = (
        RunFolder(output, recipe),
        Machine(torch_device(settings.device), settings.precision),
    )
    torch.set_num_threads(settings.threads)
    torch.set_flush_denormal(True)  # faded states are full of them, and they slow a CPU tenfold
    fit = partial(
        _fit, settings=settings, reporter=reporter, started=started, max_time_s=max_time_s
    )
    if isinstance(recipe, Recipe):
        kind = Choosing if recipe.objective == "choice" else Composing
        return fit(kind(recipe, data, run, machine, reporter), recipe, run)

    model = find_model(recipe.model)
    if not model.reader:
        first = conversion_recipe(recipe, model)
        run.claim()
        converted = RunFolder(output / "converted", first)
        if not read_reader(converted.path):
            result = fit(Answering(first, model, data, machine, reporter), first, converted)
            if result.steps_left:
                return replace(result, steps_left=result.steps_left + recipe.steps)
        model = find_model(str(converted.path))
    return fit(Answering(recipe, model, data, machine, reporter), recipe, run)


def _fit(
    course: Course,
    recipe: Recipe | ReaderRecipe,
    run: RunFolder,
    *,
    settings: Settings,
    reporter: Reporter,
    started: float,
    max_time_s: float,
) -> Trained:
    student, batches, add_gradients = course.student, course.batches, course.add_gradients
    device, output = torch_device(settings.device), run.path
    needed, available = course.memory(), device_memory(device)
    reporter.note(f"memory: {needed} of the {human_bytes(available)} on {device}")
    if sum(needed) > available:
        reporter.warn(f"that may not fit: {TO_FIT}")
    # Only where each core can have a batch of its own, and all of those fit.
    has_room = device == "cpu" and settings.threads * sum(needed) <= available
    processes = settings.threads if has_room and recipe.accumulate % settings.threads == 0 else 1
    held = held_entries(student.base.weights)
    optimiser = Optimiser(student.learning(), recipe.optimiser, recipe.steps, held)

    run.claim()
    origin = digest(student.base.digest, course.data_digest)
    done, saved = run.load_checkpoint(origin)
    optimiser.restore(saved)
    if resumed_from := done:
        reporter.note(f"resuming after step {done}")

    history, log = [], _Log(reporter, done, recipe.steps)
    with (
        crew(lambda n: add_gradients(batches[n]), [*student.learning().values()], processes)
        if processes > 1
        else _alone(add_gradients, _load(batches, recipe, done, device, settings.threads)) as work,
        reporter.task("training", recipe.steps - done, "steps") as advance,
    ):
        while done < recipe.steps:
            try:
                log.add(work(range(done * recipe.accumulate, (done + 1) * recipe.accumulate)))
            except torch.OutOfMemoryError as error:
                raise StatecacheError(f"{device} ran out of memory: {TO_FIT}") from error
            optimiser.step(done)
            done += 1
            advance(1)

            last = done == recipe.steps or time.monotonic() - started >= max_time_s
            if (last or done % recipe.validate_every == 0) and (scores := course.validate(done)):
                history.append(scores)
                log.report(done, scores)
            elif last or log.is_due():
                log.report(done)
            if last or done % recipe.checkpoint_every == 0:
                log.require_finite(done, *(p.half() for p in student.learning().values()))
                run.save_checkpoint(origin, done, optimiser.tensors())
            if last:
                break

    if not (left := recipe.steps - done):
        student.write(output, recipe.settings)
    seconds = time.monotonic() - started
    return Trained(None if left else str(output), done, left, resumed_from, seconds, history)


class _Log:
    """Losses are read only now and then, as reading one stalls a GPU."""

    def __init__(self, reporter: Reporter, done: int, steps: int) -> None:
        self._reporter, self._steps = reporter, steps
        self._losses: list[Tensor] = []
        self._last_step, self._last_time = done, time.monotonic()

    def add(self, losses: Iterable[Tensor]) -> None:
        self._losses += losses

    def is_due(self) -> bool:
        return time.monotonic() - self._last_time >= REPORT_EVERY_S

    def report(self, done: int, validation: Validation | None = None) -> None:
        self.require_finite(done)
        line = f"step {done} of {self._steps}: loss {torch.stack(self._losses).mean():.3f}"
        if validation:
            line += f", held out {validation.loss:.3f}, exact {validation.exact:.1%}"
        step_s = (time.monotonic() - self._last_time) / (done - self._last_step)
        left = timedelta(seconds=round(step_s * (self._steps - done)))
        self._reporter.note(f"{line}; {step_s:.3g} s a step, {left} left")
        self._losses.clear()
        self._last_step, self._last_time = done, time.monotonic()

    def require_finite(self, done: int, *weights: Tensor) -> None:
        losses = [torch.stack(self._losses)] if self._losses else []
        if not all(tensor.isfinite().all() for tensor in (*losses, *weights)):
            raise StatecacheError(
                f"training diverged by step {done}: the loss or a weight is not finite. The last "
                "good checkpoint is kept; lower the rates in [optimiser] and train into another -o"
            )


@contextmanager
def _alone(
    add_gradients: Callable[[Batch], Tensor], stream: Iterator[Batch]
) -> Iterator[Callable[[range], list[Tensor]]]:
    """As `crew`, in this process."""
    yield lambda numbers: [*map(add_gradients, islice(stream, len(numbers)))]


def _load(
    batches: Dataset[Batch], recipe: Recipe | ReaderRecipe, done: int, device: str, threads: int
) -> Iterator[Batch]:
    """A GPU outruns one process that makes batches; a CPU has no cores to spare for more."""
    numbers = range(done * recipe.accumulate, recipe.steps * recipe.accumulate)
    on_gpu = device != "cpu"
    workers = threads - 1 if on_gpu else 0
    if workers:
        gc.freeze()  # or each worker's collector would touch the sources, and so copy them
    loader = DataLoader(
        batches,
        None,
        sampler=numbers,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=on_gpu,
    )
    return iter(loader)


def _unchanged(batch: Batch) -> Batch:
    return batch
