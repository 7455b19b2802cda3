"""The training loop."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch
from torch.utils.data import DataLoader

from statecache.config import Choices, Settings
from statecache.engine.choose import torch_device
from statecache.engine.nn.mamba2 import Mamba2
from statecache.errors import StatecacheError
from statecache.model.folder import CONFIG_FILE, Model, find_model, write_model
from statecache.progress import Reporter
from statecache.train.batches import Batch, Batches
from statecache.train.objective import Losses, bptc
from statecache.train.optimiser import Optimiser
from statecache.train.recipe import Recipe
from statecache.train.run_folder import RunFolder
from statecache.train.seed import write_seed
from statecache.train.sources import LoadedSource, load_source

VALIDATION_BATCHES = 8


class Validation(msgspec.Struct):
    step: int
    loss: float
    exact: float | None  # share of labelled questions whose every token was the likeliest


class Trained(msgspec.Struct):
    model: str
    steps: int
    resumed_from: int
    seconds: float
    validation: list[Validation]


def train(
    recipe: Recipe, data: Path, output: Path, machine: Settings, reporter: Reporter
) -> Trained:
    """Run `recipe`, or what its checkpoint in `output` leaves of it, and write the model there."""
    started = time.perf_counter()
    run = RunFolder(output, recipe)
    device = torch_device(machine.device)
    sources, held_out = zip(*(load_source(source, data) for source in recipe.sources), strict=True)
    base = _base_model(recipe, run, list(sources))
    model_settings = {**base.settings, **recipe.settings}
    settings = Choices().resolve(model_settings)
    batches = Batches(recipe, base, settings, sources)
    validation_batches = _validation_batches(recipe, base, settings, list(held_out))

    torch.set_num_threads(machine.threads)
    torch.set_flush_denormal(True)  # faded states are full of them, and they slow a CPU tenfold
    model = Mamba2.load(base.weights, device)
    if recipe.compile:
        for block in model.backbone.layers:
            block.compile(dynamic=False)
    optimiser = Optimiser(model, recipe.optimiser, recipe.steps)
    objective = _Objective(model, batches.prompts.prefix, recipe.batches.compose, device)

    run.claim()
    resumed_from, saved = run.load_checkpoint()
    optimiser.restore(saved)
    if resumed_from:
        reporter.note(f"resuming after step {resumed_from}")

    history, recent = [], []
    remaining = range(resumed_from, recipe.steps)
    with reporter.task("training", len(remaining), "steps") as advance:
        for step, batch in zip(remaining, _load(batches, remaining, device, machine), strict=True):
            losses = objective(batch)
            (losses.answer + recipe.language_loss * losses.language).backward()
            optimiser.step(step)
            recent.append(losses.answer.detach())  # reading it now would stall a GPU
            advance(1)

            done = step + 1
            if done % recipe.validate_every == 0 or done == recipe.steps:
                line = f"step {done}, {time.perf_counter() - started:.0f} s: "
                line += f"answer loss {torch.stack(recent).mean():.3f}"
                if validation_batches:
                    history.append(objective.validate(validation_batches, done))
                    line += f", held out {history[-1].loss:.3f}, exact {history[-1].exact or 0:.1%}"
                reporter.note(line)
                recent.clear()
            if done % recipe.checkpoint_every == 0 or done == recipe.steps:
                _require_finite(model, done)
                run.save_checkpoint(done, optimiser.tensors())

    tensors = {name: tensor.half().cpu().numpy() for name, tensor in model.state_dict().items()}
    write_model(output, model.config, tensors, base.tokenizer, model_settings)
    return Trained(str(output), recipe.steps, resumed_from, time.perf_counter() - started, history)


@dataclass(frozen=True)
class _Objective:
    model: Mamba2
    prefix: list[int]
    method: str
    device: str

    def __call__(self, batch: Batch) -> Losses:
        batch = Batch(*(tensor.to(self.device, non_blocking=True) for tensor in batch))
        with torch.autocast("cuda", torch.bfloat16, enabled=self.device != "cpu"):
            return bptc(self.model, batch, self.prefix, self.method)

    def validate(self, batches: list[Batch], step: int) -> Validation:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            results = [self(batch) for batch in batches]
        exact = torch.cat([result.exact for result in results]).cpu()
        labelled = torch.cat([batch.labelled for batch in batches])
        loss = sum(float(result.answer) for result in results) / len(results)
        return Validation(
            step, loss, float(exact[labelled].float().mean()) if labelled.any() else None
        )


def _base_model(recipe: Recipe, run: RunFolder, sources: list[LoadedSource]) -> Model:
    if recipe.model is not None or recipe.new_model is None:
        return find_model(str(recipe.model))
    if not (run.seed / CONFIG_FILE).exists():
        run.claim()
        write_seed(run.seed, recipe.new_model, sources, recipe.settings, recipe.seed)
    return find_model(str(run.seed))


def _validation_batches(
    recipe: Recipe, base: Model, settings: Settings, held_out: list[LoadedSource]
) -> list[Batch]:
    """Each question with its gold chunk alone, and nothing swapped."""
    replace = msgspec.structs.replace
    plain = replace(recipe, batches=replace(recipe.batches, pool_sizes=(1,), reword=0.0))
    sources = [
        LoadedSource(replace(source.recipe, disguise=0.0), source.paragraphs)
        for source in held_out
        if source.paragraphs
    ]
    batches = Batches(plain, base, settings, sources)
    return [batches[index] for index in range(VALIDATION_BATCHES)] if sources else []


def _load(batches: Batches, steps: range, device: str, machine: Settings) -> Iterator[Batch]:
    """A GPU outruns one process that makes batches; a CPU has no cores to spare for more."""
    on_gpu = device != "cpu"
    workers = machine.threads - 1 if on_gpu else 0
    return iter(DataLoader(batches, None, sampler=steps, num_workers=workers, pin_memory=on_gpu))


def _require_finite(model: Mamba2, step: int) -> None:
    if not all(parameter.half().isfinite().all() for parameter in model.parameters()):
        raise StatecacheError(
            f"training diverged by step {step}; the last good checkpoint is kept. "
            "Lower the rates in [optimiser] and train into another -o"
        )
