"""The training loop."""

import gc
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import islice
from pathlib import Path

import msgspec
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from statecache.config import Choices, Settings
from statecache.engine.choose import torch_device
from statecache.errors import StatecacheError
from statecache.files import digest
from statecache.model.folder import CONFIG_FILE, Model, find_model
from statecache.progress import Reporter, human_bytes
from statecache.train.batches import Batch, Batches
from statecache.train.crew import crew
from statecache.train.gradients import Plain, Replayed, can_replay
from statecache.train.held import held_entries
from statecache.train.memory import device_memory, estimate_memory
from statecache.train.objective import Objective, check_objective
from statecache.train.optimiser import Optimiser
from statecache.train.recipe import Recipe
from statecache.train.run_folder import RunFolder
from statecache.train.seed import write_seed
from statecache.train.sources import LoadedSource, load_source
from statecache.train.student import Student
from statecache.train.validation import Validation, validate, validation_batches

REPORT_EVERY_S = 30.0
TO_FIT = 'set chunks_at_once or tune = "lora", or smaller batches'


class Trained(msgspec.Struct):
    model: str | None  # None while steps are left
    steps: int
    steps_left: int
    resumed_from: int
    seconds: float
    validation: list[Validation]


def train(
    recipe: Recipe,
    data: Path,
    output: Path,
    machine: Settings,
    reporter: Reporter,
    max_time_s: float = math.inf,
) -> Trained:
    """Run `recipe`, or what its checkpoint in `output` leaves of it, and write the model there."""
    started = time.monotonic()
    run = RunFolder(output, recipe)
    device = torch_device(machine.device)
    torch.set_num_threads(machine.threads)
    torch.set_flush_denormal(True)  # faded states are full of them, and they slow a CPU tenfold

    loaded = (load_source(source, data, reporter) for source in recipe.sources)
    sources, held_out = zip(*loaded, strict=True)
    base = _base_model(recipe, run, list(sources))
    model_settings = {**base.settings, **recipe.settings}
    settings = Choices().resolve(model_settings)
    check_objective(recipe, settings)
    batches = Batches(recipe, base, settings, sources)
    batches[0]  # sources that give no question fail here, and not in a worker
    held_out_batches = validation_batches(recipe, base, settings, held_out)

    student = Student(base, recipe, device)
    objective = Objective(student.model, student.weighers, recipe, settings, batches.prompts.prefix)
    needed, available = estimate_memory(student, recipe, settings), device_memory(device)
    reporter.note(f"memory: {needed} of the {human_bytes(available)} on {device}")
    if sum(needed) > available:
        reporter.warn(f"that may not fit: {TO_FIT}")
    # Only where each core can have a batch of its own, and all of those fit.
    has_room = device == "cpu" and machine.threads * sum(needed) <= available
    processes = machine.threads if has_room and recipe.accumulate % machine.threads == 0 else 1
    held = held_entries(base.weights)
    optimiser = Optimiser(student.learning(), recipe.optimiser, recipe.steps, held)
    if recipe.compile:  # for the batches that are not read raggedly
        for block in student.model.backbone.layers:
            block.compile(dynamic=False)
    add_gradients = (Replayed if recipe.compile and can_replay(objective) else Plain)(objective)

    run.claim()
    origin = digest(base.digest, *(digest(*map(digest, s.records)) for s in sources))
    done, saved = run.load_checkpoint(origin)
    optimiser.restore(saved)
    if resumed_from := done:
        reporter.note(f"resuming after step {done}")

    history, log = [], _Log(reporter, done, recipe.steps)
    with (
        crew(lambda n: add_gradients(batches[n]), [*student.learning().values()], processes)
        if processes > 1
        else _alone(add_gradients, _load(batches, recipe, done, device, machine.threads)) as work,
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
            if held_out_batches and (last or done % recipe.validate_every == 0):
                history.append(validate(objective, held_out_batches, done))
                log.report(done, history[-1])
            elif last or log.is_due():
                log.report(done)
            if last or done % recipe.checkpoint_every == 0:
                log.require_finite(done, *(p.half() for p in student.learning().values()))
                run.save_checkpoint(origin, done, optimiser.tensors())
            if last:
                break

    if not (left := recipe.steps - done):
        student.write(output, model_settings)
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


def _base_model(recipe: Recipe, run: RunFolder, sources: list[LoadedSource]) -> Model:
    if recipe.model is not None or recipe.new_model is None:
        return find_model(str(recipe.model))
    if not (run.seed / CONFIG_FILE).exists():
        run.claim()
        write_seed(run.seed, recipe.new_model, sources, recipe.settings, recipe.seed)
    return find_model(str(run.seed))


@contextmanager
def _alone(
    add_gradients: Callable[[Batch], Tensor], stream: Iterator[Batch]
) -> Iterator[Callable[[range], list[Tensor]]]:
    """As `crew`, in this process."""
    yield lambda numbers: [*map(add_gradients, islice(stream, len(numbers)))]


def _load(
    batches: Batches, recipe: Recipe, done: int, device: str, threads: int
) -> Iterator[Batch]:
    """A GPU outruns one process that makes batches; a CPU has no cores to spare for more."""
    numbers = range(done * recipe.accumulate, recipe.steps * recipe.accumulate)
    on_gpu = device != "cpu"
    workers = threads - 1 if on_gpu else 0
    if workers:
        gc.freeze()  # or each worker's collector would touch the sources, and so copy them
    return iter(DataLoader(batches, None, sampler=numbers, num_workers=workers, pin_memory=on_gpu))
