"""The reader's task. A plain transformer is first converted into a reader, in a run of its own."""

import dataclasses
from itertools import chain
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from statecache.codec.auto import Profiles
from statecache.compose.methods import method_named
from statecache.errors import InputError, UsageError
from statecache.files import digest, write_files
from statecache.model.folder import CALIBRATION_FILE, Model
from statecache.model.tokenizer import Prompts
from statecache.settings.overrides import Overrides
from statecache.train.reader.calibrate import calibrate
from statecache.train.reader.corpus import Corpus, load_corpora
from statecache.train.reader.dataset import Batch, ReaderDataset, Sample
from statecache.train.reader.model import TrainableReader
from statecache.train.reader.network import Network
from statecache.train.reader.objective import Objective
from statecache.train.reader.pools import PoolBuilder
from statecache.train.reader.sensitivity import profile_reader
from statecache.train.recipe import ReaderRecipe
from statecache.train.task import Task, TrainingArguments

SEED_CHUNKS = 24
VALIDATION_BATCH = 24
PROFILED_BATCHES = 32
USUAL_ROW_TOKENS = 48  # of a question with its answer, and of a quotation


def conversion_recipe(recipe: ReaderRecipe, model: Model) -> ReaderRecipe:
    config, plan = model.config, recipe.conversion
    if plan is None:
        raise UsageError(f"{recipe.model} is not a reader yet: give the recipe a [conversion]")
    if config.recurrent or not config.attention:
        raise UsageError(f"{recipe.model} has recurrent layers: a reader needs a transformer")
    if plan.kv_heads > (heads := config.layers * config.attention.kv_heads):
        raise UsageError(f"{recipe.model} has {heads} key-value heads: lower conversion.kv_heads")
    short = replace(recipe.optimiser, cooldown_share=0)  # the next stage goes on at full rate
    own = {"steps": plan.steps, "sources": plan.sources, "pool_sizes": plan.pool_sizes}
    return replace(recipe, **own, optimiser=short, trains_memory=True)


class ReaderTask(Task[Batch]):
    recipe: ReaderRecipe
    model: TrainableReader

    def __init__(self, recipe: ReaderRecipe, base: Model, args: TrainingArguments) -> None:
        own = base.settings if base.reader else {}
        here = {"threads": args.threads, "device": args.device}
        settings = Overrides().resolve(recipe.settings, own, here)
        prompts, self.recipe = Prompts(base.tokenizer, settings), recipe
        if not (prompts.prefix and prompts.cue and prompts.end is not None):
            raise UsageError("a reader needs a prefix, and a template with text after {question}")
        reads_text = settings.compose == "concat" and not recipe.trains_memory
        if not (reads_text or method_named(settings.compose).weights):
            raise UsageError(f"this stage cannot learn with {settings.compose}: use picaso-r")
        # States that change with each step are made from the base's keys and values.
        stores = dataclasses.replace(base, reader=None) if recipe.trains_memory else base

        trained: list[list[Sample]] = []
        held_out: dict[str, Corpus] = {}
        loaded: dict[object, list[Corpus]] = {}  # sources may differ only in how they are asked
        for source in recipe.sources:
            same = source.glob, source.form, source.limit, source.distractors
            if same not in loaded:
                loaded[same] = load_corpora(source, args.data, stores, settings, args.reporter)
            corpora = loaded[same]
            held_out |= {it.name: it for it in corpora if it.name in recipe.held_out}
            kept = (corpus for corpus in corpora if corpus.name not in recipe.held_out)
            trained.append([(corpus, question) for corpus in kept for question in corpus.questions])
            if not trained[-1]:
                raise InputError(f"{source.glob} gives no question: check --data")
        if base.reader and (unknown := {*recipe.held_out} - {*held_out}):
            raise InputError(
                f"held_out names {min(unknown)}, which is not in {args.data}: correct it"
            )
        self.data_digest = digest(*((it.row, it.hits) for _, it in chain(*trained)))
        self.dataset = dataset = ReaderDataset(recipe, trained, prompts, settings)
        examples = [dataset.as_queried((it, q)) for it in held_out.values() for q in it.questions]
        self.validation_batches = [
            Batch(examples[first : first + VALIDATION_BATCH], quotations=0, progress=1, seed=0)
            for first in range(0, len(examples), VALIDATION_BATCH)
        ]
        self._held_out, self._settings, self._args = [*held_out.values()], settings, args
        self._prompts = prompts

        torch.manual_seed(recipe.seed)
        network = Network(base.weights, args.device, args.weights_dtype("lora"))
        self.model = TrainableReader(base, network, recipe.conversion, recipe.trains_memory)
        if not base.reader:
            samples = (
                corpus.stored.keys_and_values(question.hits[0][0])
                for questions in trained
                for corpus, question in questions[:: 1 + len(questions) // SEED_CHUNKS]
            )
            self.model.initialise(*torch.cat([*samples], 2))
        pools = PoolBuilder(self.model, corpora[0].stored.prefix, settings)
        self.objective = Objective(self.model, pools, prompts)

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        losses = self.objective(batch)
        return losses.total, losses.reported.mean()

    def evaluate(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.objective(batch)[1:]

    def activation_bytes(self) -> int:
        config, dtype = self.model.network.config, self.model.network.dtype
        rows = max(source.questions * (1 + source.quotations) for source in self.recipe.sources)
        token = config.layers * (12 * config.d_model + 4 * config.d_mlp) * dtype.itemsize
        return rows * USUAL_ROW_TOKENS * token

    def save(self, folder: Path) -> None:
        super().save(folder)
        base, reporter = self.model.base, self._args.reporter
        if self.recipe.trains_memory:  # a later stage calibrates, on stores of the new memory
            return
        profiles = Profiles.of_model(base, self._prompts)  # which it has then been trained under
        if not profiles.kv:
            batches = [self.dataset[n] for n in range(min(PROFILED_BATCHES, self.recipe.steps))]
            profiles = Profiles(kv=profile_reader(self.model, self.objective, batches, reporter))
        write_files(folder, {CALIBRATION_FILE: profiles.to_bytes(base, self._prompts)})
        if self._held_out:
            calibrate(self._held_out, self._settings, reporter, folder)
