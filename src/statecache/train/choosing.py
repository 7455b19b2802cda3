"""The course of Set-LLM (arXiv 2505.15433): an answer's text, after its options as a set."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from random import Random
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.data import Dataset

from statecache.compose.sets import Arranged
from statecache.engine.nn.scoring import Scored, score
from statecache.errors import InputError, UsageError
from statecache.files import digest
from statecache.model.folder import find_model
from statecache.progress import Reporter
from statecache.query.choose import SetPrompts
from statecache.train.lessons import Lesson, load_lessons
from statecache.train.memory import Estimate, estimate_reading
from statecache.train.objective import autocast
from statecache.train.recipe import Recipe
from statecache.train.run_folder import RunFolder
from statecache.train.student import Machine, Student
from statecache.train.validation import BATCHES, Validation

SORTED_BATCHES = 16  # are cut from lessons in the order of their length, to spare padding

Item = TypeVar("Item")


class LessonBatches(Dataset[list[Arranged]]):
    """A batch is of one source, which gives all its lessons before it repeats any."""

    def __init__(
        self, recipe: Recipe, prompts: SetPrompts, sources: Sequence[Sequence[Lesson]]
    ) -> None:
        self._recipe, self._prompts, self._sources = recipe, prompts, sources
        self._epoch = lru_cache(len(sources))(self._draw_epoch)
        rng, numbers = Random(recipe.seed), range(max(1, recipe.steps * recipe.accumulate))
        weights = (recipe.mix_at(number // recipe.accumulate).weights for number in numbers)
        used = [0] * len(sources)
        self._scheduler = []  # of each batch: its source, and how many that has given before
        for each in weights:
            [source] = rng.choices(range(len(sources)), each)
            self._scheduler.append((source, used[source]))
            used[source] += 1

    def __getitem__(self, number: int) -> list[Arranged]:
        source, turn = self._scheduler[number]
        count = -(-len(self._sources[source]) // self._recipe.batches.questions)
        rng = Random(f"{self._recipe.seed}:{number}")
        lessons = self._epoch(source, turn // count)[turn % count]
        shuffled = (it._replace(options=rng.sample(it.options, len(it.options))) for it in lessons)
        return [arranged(self._prompts, lesson) for lesson in shuffled]

    def _draw_epoch(self, source: int, epoch: int) -> list[Sequence[Lesson]]:
        rng, size = Random(f"{self._recipe.seed}:{source}:{epoch}"), self._recipe.batches.questions
        lessons = rng.sample(self._sources[source], len(self._sources[source]))
        batches = [
            batch
            for some in _cut(lessons, size * SORTED_BATCHES)
            for batch in _cut(sorted(some, key=lambda lesson: len(repr(lesson))), size)
        ]
        return rng.sample(batches, len(batches))


class Choosing:
    def __init__(
        self, recipe: Recipe, data: Path, run: RunFolder, machine: Machine, reporter: Reporter
    ) -> None:
        sources, held_out = zip(*(load_lessons(it, data) for it in recipe.sources), strict=True)
        self.data_digest = digest(*(digest(*map(digest, lessons)) for lessons in sources))
        self._recipe, base = recipe, find_model(str(recipe.model))
        self._prompts = SetPrompts(base, recipe.settings_for(base.settings))
        fitting = [[*filter(self._fits, lessons)] for lessons in sources]
        for source, lessons, kept in zip(recipe.sources, sources, fitting, strict=True):
            if not kept:
                raise InputError(f"no row of {source.files} fits batches.question_tokens: raise it")
            if dropped := len(lessons) - len(kept):
                reporter.note(f"{dropped:,} rows of {source.files} are too long, and are left out")
        self.batches = LessonBatches(recipe, self._prompts, fitting)
        most = BATCHES * recipe.batches.questions // len(sources) + 1
        self._held_out = [it for lessons in held_out for it in lessons[:most] if self._fits(it)]
        self.student = Student(base, recipe, machine)

    def memory(self) -> Estimate:
        shape = self._recipe.batches
        return estimate_reading(self.student, shape.questions * shape.question_tokens)

    def add_gradients(self, batch: list[Arranged]) -> Tensor:
        loss = -self._score(batch).logprobs.mean()
        (loss / self._recipe.accumulate).backward()
        return loss.detach()

    @torch.no_grad()
    def validate(self, step: int) -> Validation | None:
        if not (rows := [arranged(self._prompts, lesson) for lesson in self._held_out]):
            return None
        scores = map(self._score, _cut(rows, self._recipe.batches.questions))
        logprobs, likeliest = map(torch.cat, zip(*scores, strict=True))
        exact = [bool(own.all()) for own in likeliest.split([len(row.targets) for row in rows])]
        return Validation(step, -logprobs.mean().item(), sum(exact) / len(exact))

    def _score(self, rows: Sequence[Arranged]) -> Scored:
        with autocast(self.student.model):
            return score(self.student.model, rows)

    def _fits(self, lesson: Lesson) -> bool:
        try:
            tokens = len(arranged(self._prompts, lesson).tokens)
        except UsageError:  # it is past even the model's positions
            return False
        return tokens <= self._recipe.batches.question_tokens


def arranged(prompts: SetPrompts, lesson: Lesson) -> Arranged:
    return prompts.arrange(lesson.question, lesson.options, [lesson.answer])


def _cut(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[first : first + size] for first in range(0, len(items), size)]
