"""The course that teaches a reader to answer. A transformer is first converted into one."""

from functools import partial
from itertools import chain
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from statecache.compose.methods import method_named
from statecache.errors import InputError, UsageError
from statecache.files import digest
from statecache.model.folder import Model
from statecache.model.tokenizer import Prompts
from statecache.progress import Reporter
from statecache.settings import Overrides
from statecache.train.memory import Estimate
from statecache.train.reader.calibrate import calibrate
from statecache.train.reader.corpus import Corpus, load_corpora
from statecache.train.reader.examples import Asked, Batch, Batches
from statecache.train.reader.network import Network
from statecache.train.reader.objective import Objective
from statecache.train.reader.student import ReaderStudent
from statecache.train.recipe import ReaderRecipe
from statecache.train.student import Machine
from statecache.train.validation import Validation

SEED_CHUNKS = 24
VALIDATION_BATCH = 24
USUAL_ROW_TOKENS = 48  # of a question with its answer, and of a quotation


def conversion_recipe(recipe: ReaderRecipe, model: Model) -> ReaderRecipe:
    config, plan = model.config, recipe.conversion
    if plan is None:
        raise UsageError(f"{recipe.model} is not a reader yet: give the recipe a [conversion]")
    if config.family != "llama" or not config.attention:
        raise UsageError(
            f"a reader is made of a llama model, and {recipe.model} is {config.family}"
        )
    if plan.kv_heads > (heads := config.layers * config.attention.kv_heads):
        raise UsageError(f"{recipe.model} has {heads} key-value heads: lower conversion.kv_heads")
    short = replace(recipe.optimiser, cooldown_share=0)  # the next stage goes on at full rate
    return replace(
        recipe, steps=plan.steps, sources=plan.sources, pool_sizes=plan.pool_sizes, optimiser=short
    )


class Answering:
    def __init__(
        self, recipe: ReaderRecipe, base: Model, data: Path, machine: Machine, reporter: Reporter
    ) -> None:
        own = base.settings if base.reader else {}
        here = {"threads": torch.get_num_threads(), "device": machine.device}
        settings = Overrides().resolve(recipe.settings, own, here)
        prompts, self._recipe = Prompts(base.tokenizer, settings), recipe
        if not (prompts.prefix and prompts.cue and prompts.end is not None):
            raise UsageError(
                "a reader needs a prefix, and a template that goes on after {question}"
            )
        if not method_named(settings.compose).weights:
            raise UsageError(f"a reader cannot learn with {settings.compose}: use picaso-r")

        trained: list[list[Asked]] = []
        held_out: dict[str, Corpus] = {}
        loaded: dict[object, list[Corpus]] = {}  # sources may differ only in how they are asked
        for source in recipe.sources:
            if (same := (source.manuals, source.files, source.form, source.limit)) not in loaded:
                loaded[same] = load_corpora(source, data, base, settings, reporter)
            corpora = loaded[same]
            held_out |= {it.name: it for it in corpora if it.name in recipe.held_out}
            kept = (corpus for corpus in corpora if corpus.name not in recipe.held_out)
            trained.append([(corpus, question) for corpus in kept for question in corpus.questions])
            if not trained[-1]:
                raise InputError(
                    f"{source.manuals or source.files} gives no question: check --data"
                )
        if base.reader and (unknown := {*recipe.held_out} - {*held_out}):
            raise InputError(
                f"held_out names {min(unknown)}, which is no manual in {data}: mend it"
            )
        self.data_digest = digest(*((it.row, it.hits) for _, it in chain(*trained)))
        self.batches = Batches(recipe, trained, prompts, settings)
        self._held_out = [
            self.batches.as_asked((c, q)) for c in held_out.values() for q in c.questions
        ]

        torch.manual_seed(recipe.seed)
        network = Network(base.weights, machine.device, machine.weights_dtype("lora"))
        self.student = student = ReaderStudent(base, network, recipe.conversion)
        if not base.reader:
            samples = (
                corpus.memories.keys_and_values(question.hits[0][0])
                for questions in trained
                for corpus, question in questions[:: 1 + len(questions) // SEED_CHUNKS]
            )
            student.seed(*torch.cat([*samples], 2))
        elif held_out:
            student.after_writing = partial(calibrate, [*held_out.values()], settings, reporter)
        self._objective = Objective(student, corpora[0].memories.prefix, prompts, settings)

    def memory(self) -> Estimate:
        network, learning = self.student.network, self.student.learning().values()
        config = network.config
        rows = max(source.questions * (1 + source.quotations) for source in self._recipe.sources)
        token = config.layers * (12 * config.d_model + 4 * config.d_mlp) * network.dtype.itemsize
        return Estimate(
            weights=sum(matrix.nbytes for matrix in network.matrices.values()),
            optimiser=3 * sum(parameter.nbytes for parameter in learning),
            activations=rows * USUAL_ROW_TOKENS * token,
        )

    def add_gradients(self, batch: Batch) -> Tensor:
        losses = self._objective(batch)
        (losses.total / self._recipe.accumulate).backward()
        return losses.pointer.mean()

    def validate(self, step: int) -> Validation | None:
        """Of the pointer alone."""
        if not (examples := self._held_out):
            return None
        with torch.no_grad():
            firsts = range(0, len(examples), VALIDATION_BATCH)
            batches = (Batch(examples[at : at + VALIDATION_BATCH], 0, 1, 0) for at in firsts)
            _, losses, are_right = zip(*map(self._objective, batches), strict=True)
        loss, exact = (torch.cat(each).float().mean().item() for each in (losses, are_right))
        return Validation(step, loss, exact)
