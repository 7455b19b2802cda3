"""The training loop."""

import math
import os
import time
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from statecache.engine.plan import torch_device
from statecache.errors import StatecacheError
from statecache.files import digest
from statecache.model.folder import find_model
from statecache.model.reader import read_reader
from statecache.progress import Reporter, human_bytes
from statecache.settings import Settings
from statecache.train import workers
from statecache.train.builtin.layers import frozen_entries
from statecache.train.checkpoint import RunFolder
from statecache.train.choice import ChoiceTask
from statecache.train.composition import CompositionTask
from statecache.train.optimiser import Optimiser
from statecache.train.reader.task import ReaderTask, conversion_recipe
from statecache.train.recipe import AnyRecipe, Recipe, RouterRecipe
from statecache.train.router import train_router
from statecache.train.task import Task, TrainingArguments, Validation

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
    recipe: AnyRecipe,
    data: Path,
    output: Path,
    settings: Settings,
    reporter: Reporter,
    max_time_s: float = math.inf,
) -> Trained:
    """Run `recipe`, or resume it from its checkpoint in `output`, and write the model there."""
    started, run = time.monotonic(), RunFolder(output, recipe)
    device = torch_device(settings.device)
    args = TrainingArguments(data, device, settings.threads, settings.precision, reporter)
    torch.set_num_threads(settings.threads)
    torch.set_flush_denormal(True)  # decayed states are full of them, and they slow a CPU tenfold
    if isinstance(recipe, RouterRecipe):
        run.claim()
        validation = train_router(recipe, args, output)
        reporter.note(f"held out {validation.loss:.3f}, exact {validation.exact:.1%}")
        return Trained(str(output), 0, 0, 0, time.monotonic() - started, [validation])
    fit = partial(_fit, args=args, started=started, max_time_s=max_time_s)
    if isinstance(recipe, Recipe):
        if recipe.objective == "choice":
            return fit(ChoiceTask(recipe, args), run)
        return fit(CompositionTask(recipe, args, run), run)

    model = find_model(recipe.model)
    if not model.reader:
        first = conversion_recipe(recipe, model)
        run.claim()
        converted = RunFolder(output / "converted", first)
        if not read_reader(converted.path):
            result = fit(ReaderTask(first, model, args), converted)
            if result.steps_left:
                return replace(result, steps_left=result.steps_left + recipe.steps)
        model = find_model(str(converted.path))
    return fit(ReaderTask(recipe, model, args), run)


def _fit(
    task: Task[Any], run: RunFolder, args: TrainingArguments, started: float, max_time_s: float
) -> Trained:
    device, threads, reporter = args.device, args.threads, args.reporter
    recipe, base, parameters = task.recipe, task.model.base, task.model.trainable_parameters()
    needed, available = task.memory(), _device_memory(device)
    reporter.note(f"memory: {needed} of the {human_bytes(available)} on {device}")
    if sum(needed) > available:
        reporter.warn(f"that may not fit: {TO_FIT}")
    optimiser = Optimiser(parameters, recipe.optimiser, recipe.steps, frozen_entries(base.weights))

    run.claim()
    origin = digest(base.digest, task.data_digest)
    done, saved = run.load_checkpoint(origin)
    optimiser.load_state_dict(saved)
    if resumed_from := done:
        reporter.note(f"resuming after step {done}")

    # Workers are used only where each core can have a batch of its own, and all of those fit.
    has_room = device == "cpu" and threads * sum(needed) <= available
    forks = has_room and threads > 1 and recipe.accumulate % threads == 0
    history, log = [], _Log(reporter, done, recipe.steps)
    with (
        workers.forked(task, threads) if forks else workers.in_process(task, done, args) as work,
        reporter.task("training", recipe.steps - done, "steps") as advance,
    ):
        while done < recipe.steps:
            try:
                log.losses += work(range(done * recipe.accumulate, (done + 1) * recipe.accumulate))
            except torch.OutOfMemoryError as error:
                raise StatecacheError(f"{device} ran out of memory: {TO_FIT}") from error
            optimiser.step(done)
            done += 1
            advance(1)

            last = done == recipe.steps or time.monotonic() - started >= max_time_s
            if task.validation_batches and (last or done % recipe.validate_every == 0):
                history.append(task.validate(done))
                log.report(done, history[-1])
            elif last or time.monotonic() - log.last_time >= REPORT_EVERY_S:
                log.report(done)
            if last or done % recipe.checkpoint_every == 0:
                log.require_finite(done, *(it.half() for it in parameters.values()))
                run.save_checkpoint(origin, done, optimiser.state_dict())
            if last:
                break

    if not (left := recipe.steps - done):
        task.save(run.path)
    seconds = time.monotonic() - started
    return Trained(None if left else str(run.path), done, left, resumed_from, seconds, history)


class _Log:
    """Losses are read only now and then, as reading one stalls a GPU."""

    def __init__(self, reporter: Reporter, done: int, steps: int) -> None:
        self._reporter, self._steps = reporter, steps
        self.losses: list[Tensor] = []
        self.last_step, self.last_time = done, time.monotonic()

    def report(self, done: int, validation: Validation | None = None) -> None:
        self.require_finite(done)
        line = f"step {done} of {self._steps}: loss {torch.stack(self.losses).mean():.3f}"
        if validation:
            line += f", held out {validation.loss:.3f}, exact {validation.exact:.1%}"
        step_s = (time.monotonic() - self.last_time) / (done - self.last_step)
        left = timedelta(seconds=round(step_s * (self._steps - done)))
        self._reporter.note(f"{line}; {step_s:.3g} s a step, {left} left")
        self.losses.clear()
        self.last_step, self.last_time = done, time.monotonic()

    def require_finite(self, done: int, *weights: Tensor) -> None:
        losses = [torch.stack(self.losses)] if self.losses else []
        if not all(tensor.isfinite().all() for tensor in (*losses, *weights)):
            raise StatecacheError(
                f"training diverged by step {done}: the loss or a weight is not finite. The last "
                "good checkpoint is kept; lower the rates in [optimiser] and train into another -o"
            )


def _device_memory(device: str) -> int:
    if device == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return torch.cuda.get_device_properties(device).total_memory
