"""Set-LLM's task (arXiv 2505.15433): predict an answer's text, after its options as a set."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from random import Random
from typing import NamedTuple, TypeVar

import msgspec
import torch
from torch import Tensor
from torch.utils.data import Dataset

from statecache.compose.sets import Arranged
from statecache.engine.nn.scoring import score
from statecache.errors import InputError, UsageError
from statecache.eval.records import Fields, Text, read_records
from statecache.eval.tasks.multiple_choice import parse_question
from statecache.files import digest
from statecache.model.folder import find_model
from statecache.query.choose import SetPrompts
from statecache.train.data.sources import matching_files
from statecache.train.model import TrainableModel
from statecache.train.recipe import Recipe
from statecache.train.task import VALIDATION_BATCHES, Task, TrainingArguments

SORTED_BATCHES = 16  # this many are cut from examples sorted by length, to save padding

Item = TypeVar("Item")


class Example(NamedTuple):
    question: str
    answer: str
    options: Sequence[str] = ()  # an instruction has none

    def arrange(self, prompts: SetPrompts) -> Arranged:
        return prompts.arrange(self.question, self.options, [self.answer])


class ChoiceTask(Task[list[Arranged]]):
    recipe: Recipe
    model: TrainableModel

    def __init__(self, recipe: Recipe, args: TrainingArguments) -> None:
        self.recipe, base, size = recipe, find_model(str(recipe.model)), recipe.batches.questions
        self._prompts = SetPrompts(base, recipe.settings_for(base.settings))
        sources, digests, held_out = [], [], list[Example]()
        for source in recipe.sources:
            rows, tail = source.split(_read_examples(str(source.files), args.data))
            if not (kept := [*filter(self._fits, rows)]):
                raise InputError(f"no row of {source.files} fits batches.question_tokens: raise it")
            if dropped := len(rows) - len(kept):
                args.reporter.note(f"left out {dropped:,} rows of {source.files} that are too long")
            sources.append(kept)
            digests.append(digest(*map(digest, rows)))
            held_out += tail[: VALIDATION_BATCHES * size // len(recipe.sources) + 1]
        self.data_digest = digest(*digests)
        self.dataset = ChoiceDataset(recipe, self._prompts, sources)
        arranged = [example.arrange(self._prompts) for example in held_out if self._fits(example)]
        self.validation_batches = _batched(arranged, size)
        self.model = TrainableModel(base, recipe, args)

    def loss(self, batch: list[Arranged]) -> tuple[Tensor, Tensor]:
        with self.model.autocast():
            loss = -score(self.model.lm, batch).logprobs.mean()
        return loss, loss

    def evaluate(self, batch: list[Arranged]) -> tuple[Tensor, Tensor]:
        with self.model.autocast():
            logprobs, likeliest = score(self.model.lm, batch)
        by_row = likeliest.split([len(row.targets) for row in batch])
        return -logprobs, torch.stack([row.all() for row in by_row])

    def activation_bytes(self) -> int:
        (token, logits), config = self.model.bytes_per_token(), self.recipe.batches
        return config.questions * config.question_tokens * (token + logits // 2)  # half are scored

    def _fits(self, example: Example) -> bool:
        try:
            return len(example.arrange(self._prompts).tokens) <= self.recipe.batches.question_tokens
        except UsageError:  # it is longer than even the model's context
            return False


class ChoiceDataset(Dataset[list[Arranged]]):
    """A batch is of one source, which gives all its examples before it repeats any."""

    def __init__(self, recipe: Recipe, prompts: SetPrompts, sources: list[list[Example]]) -> None:
        self._recipe, self._prompts, self._sources = recipe, prompts, sources
        self._epoch = lru_cache(len(sources))(self._draw_epoch)
        rng, used = Random(recipe.seed), [0] * len(sources)
        self._schedule = []  # of each batch: its source, and how many that has given before
        for number in range(recipe.steps * recipe.accumulate):
            weights = recipe.mix_at(number // recipe.accumulate).weights
            [source] = rng.choices(range(len(sources)), weights)
            self._schedule.append((source, used[source]))
            used[source] += 1

    def __getitem__(self, number: int) -> list[Arranged]:
        source, turn = self._schedule[number]
        count = -(-len(self._sources[source]) // self._recipe.batches.questions)
        rng = Random(f"{self._recipe.seed}:{number}")
        batch = self._epoch(source, turn // count)[turn % count]
        shuffled = (it._replace(options=rng.sample(it.options, len(it.options))) for it in batch)
        return [example.arrange(self._prompts) for example in shuffled]

    def _draw_epoch(self, source: int, epoch: int) -> list[list[Example]]:
        rng, size = Random(f"{self._recipe.seed}:{source}:{epoch}"), self._recipe.batches.questions
        examples = rng.sample(self._sources[source], len(self._sources[source]))
        batches = [
            batch
            for bucket in _batched(examples, size * SORTED_BATCHES)
            for batch in _batched(sorted(bucket, key=lambda example: len(repr(example))), size)
        ]
        return rng.sample(batches, len(batches))


class _Instruction(msgspec.Struct):
    instruction: Text
    output: Text
    input: str = ""


class _Message(msgspec.Struct):
    role: str
    content: str


def _read_examples(glob: str, data: Path) -> list[Example]:
    if rows := [row for path in matching_files(glob, data) for row in read_records(path, _parse)]:
        return rows
    raise InputError(f"no row matches {glob} in {data}: check --data and the recipe")


def _parse(fields: Fields) -> Example:
    if "instruction" in fields:
        row = msgspec.convert(fields, _Instruction)
        return Example(f"{row.instruction}\n{row.input}".strip(), row.output.strip())
    if "messages" in fields:
        messages = msgspec.convert(fields["messages"], list[_Message])
        first = {message.role: message.content.strip() for message in reversed(messages)}
        if not (first.get("user") and first.get("assistant")):
            raise ValueError("it needs a user message and an assistant message")
        return Example(first["user"], first["assistant"])
    asked = parse_question(fields)
    return Example(asked.question, asked.answers[0], [option.text for option in asked.options])


def _batched(items: list[Item], size: int) -> list[list[Item]]:
    return [items[first : first + size] for first in range(0, len(items), size)]
