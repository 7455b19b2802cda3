"""The course that teaches a model to answer from composed states."""

from functools import cached_property
from pathlib import Path

from torch import Tensor

from statecache.files import digest
from statecache.model.folder import CONFIG_FILE, Model, find_model
from statecache.progress import Reporter
from statecache.train.batches import Batch, Batches
from statecache.train.gradients import Plain, Replayed, can_replay
from statecache.train.memory import Estimate, estimate_memory
from statecache.train.objective import Objective, check_objective
from statecache.train.recipe import Recipe
from statecache.train.run_folder import RunFolder
from statecache.train.seed import write_seed
from statecache.train.sources import LoadedSource, load_source
from statecache.train.student import Machine, Student
from statecache.train.validation import Validation, validate, validation_batches


class Composing:
    def __init__(
        self, recipe: Recipe, data: Path, run: RunFolder, machine: Machine, reporter: Reporter
    ) -> None:
        loaded = (load_source(source, data, reporter) for source in recipe.sources)
        sources, held_out = zip(*loaded, strict=True)
        self.data_digest = digest(*(digest(*map(digest, source.records)) for source in sources))
        base = _base_model(recipe, run, list(sources))
        self._recipe, self._settings = recipe, recipe.settings_for(base.settings)
        check_objective(recipe, self._settings, base.config)
        self.batches = Batches(recipe, base, self._settings, sources)
        self.batches[0]  # sources that give no question fail here, and not in a worker
        self._held_out = validation_batches(recipe, base, self._settings, held_out)

        self.student = student = Student(base, recipe, machine)
        prefix = self.batches.prompts.prefix
        self._objective = Objective(student.model, student.weighers, recipe, self._settings, prefix)

    def memory(self) -> Estimate:
        return estimate_memory(self.student, self._recipe, self._settings)

    def add_gradients(self, batch: Batch) -> Tensor:
        return self._adder(batch)

    def validate(self, step: int) -> Validation | None:
        return validate(self._objective, self._held_out, step) if self._held_out else None

    @cached_property
    def _adder(self) -> Plain | Replayed:
        replays = self._recipe.compile and can_replay(self._objective)
        return (Replayed if replays else Plain)(self._objective)


def _base_model(recipe: Recipe, run: RunFolder, sources: list[LoadedSource]) -> Model:
    if recipe.model is not None or recipe.new_model is None:
        return find_model(str(recipe.model))
    if not (run.seed / CONFIG_FILE).exists():
        run.claim()
        write_seed(run.seed, recipe.new_model, sources, recipe.settings, recipe.seed)
    return find_model(str(run.seed))
