from dataclasses import dataclass
from pathlib import Path

import pytest
from support import json_lines, write_files

from statecache.model.folder import find_model
from statecache.progress import SILENT
from statecache.settings import Settings
from statecache.train.data.sources import load_source
from statecache.train.recipe import read_recipe

RECIPE = """
steps = 6
validate_every = 6
checkpoint_every = 2
[settings]
chunk_tokens = 64
prefix = "Notes:"
template = "{question}="
[[sources]]
files = "squad.jsonl"
validation_share = 0.25
[[sources]]
files = "prose.jsonl"
[batches]
chunks = 6
questions = 6
question_tokens = 48
neighbourhood = 3
pool_sizes = [3]
[optimiser]
matrix_rate = 0.02
embedding_rate = 0.01
vector_rate = 0.01
warmup_steps = 0
"""
PORTS = ("Mull", "Oban", "Leith", "Wick", "Ayr")


@dataclass
class Experiment:
    """A small recipe with its data. Overrides are those of --set, with __ for the dots."""

    folder: Path
    model: Path

    def recipe(self, file="r.toml", **overrides):
        dotted = {key.replace("__", "."): value for key, value in overrides.items()}
        return read_recipe(self.folder / file, {"model": str(self.model), **dotted})

    def dataset(self, **overrides):
        from statecache.train.data.batches import BatchDataset

        recipe = self.recipe(**overrides)
        sources = [load_source(source, self.folder)[0] for source in recipe.sources]
        return BatchDataset(recipe, find_model(recipe.model), Settings(**recipe.settings), sources)

    def task(self, device="cpu", **overrides):
        """With its first batch."""
        from statecache.train.composition import CompositionTask
        from statecache.train.task import TrainingArguments

        recipe = self.recipe(sources__0__validation_share=0, **overrides)
        task = CompositionTask(recipe, TrainingArguments(self.folder, device))
        return task, task.dataset[0]

    def train(self, output="run", file="r.toml", reporter=SILENT, max_time_s=1e9, **overrides):
        from statecache.train.loop import train

        recipe, machine = self.recipe(file, **overrides), Settings(threads=1, device="cpu")
        return train(recipe, self.folder, self.folder / output, machine, reporter, max_time_s)

    def trained(self, output="run"):
        return find_model(str(self.folder / output))


@pytest.fixture
def experiment(tmp_path, tiny_model):
    import torch

    def paragraph(n):
        context = f"Boat {n} was built in {1900 + n}. It sailed to {PORTS[n % 5]} with coal."
        qas = [{"question": f"When was boat {n} built?", "answers": [str(1900 + n)]}]
        return {"title": "Boats", "context": context, "qas": qas}

    prose = (f"The keeper painted {n} doors of the old tower in March." for n in range(2, 22))
    files = {
        "squad.jsonl": json_lines(*map(paragraph, range(40))),
        "prose.jsonl": json_lines(*({"text": text} for text in prose)),
        "r.toml": RECIPE,
    }
    torch.set_num_threads(1)
    yield Experiment(write_files(tmp_path, files), tiny_model)
    torch.set_flush_denormal(False)  # training sets it for the whole process
