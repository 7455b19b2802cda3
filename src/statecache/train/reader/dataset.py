"""A reader's batches: which questions are in each, and which hits each is answered from."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from torch.utils.data import Dataset

from statecache.answer import Turn
from statecache.compose.relevance import from_logits
from statecache.decode.sentences import Sentences
from statecache.model.tokenizer import Prompts
from statecache.settings import Settings
from statecache.train.reader.corpus import Corpus, Place, Question
from statecache.train.recipe import ReaderRecipe, ReaderSource

GOLD_ADDED = 0.7  # how often evidence that the retriever missed takes the last hit's place
UNIFORM_SHARE = 0.06  # of pools, as with --chunk or --weighting uniform
GAMMA_SPREAD = 0.3
CASUAL_SHARE = 0.3  # of a data set's questions, which lose their capitals and question mark
UNRELATED_SHARE = 0.05  # of batches, whose questions are each put after an unrelated one
SORTED_BATCHES = 8
HISTORY_TURNS = 2

Sample = tuple[Corpus, Question]


class Example(NamedTuple):
    corpus: Corpus
    question: Question
    prompt: list[int]
    earlier: int  # how many of its tokens are earlier turns
    chunks: list[int]  # in composition order, the most relevant last
    relevance: np.ndarray
    evidence: list[Place]  # as much of the question's as they hold

    @property
    def sentences(self) -> list[Sentences]:
        return [self.corpus.sentences[chunk] for chunk in self.chunks]


class Batch(NamedTuple):
    examples: list[Example]
    quotations: int  # for each
    progress: float  # through the run, from 0 to 1
    seed: int


class ReaderDataset(Dataset[Batch]):
    """The batches of a step are of one source, and so take equally long in their processes."""

    def __init__(
        self,
        recipe: ReaderRecipe,
        questions: Sequence[Sequence[Sample]],
        prompts: Prompts,
        settings: Settings,
    ) -> None:
        """`questions` are those of each of the recipe's sources."""
        self._recipe, self._questions = recipe, questions
        self._prompts, self._settings = prompts, settings
        self._lengths = [
            np.array([self._length(sample, source) for sample in own])
            for own, source in zip(questions, recipe.sources, strict=True)
        ]
        weights = np.array([source.weight for source in recipe.sources])
        rng = np.random.default_rng(recipe.seed)
        by_step = rng.choice(len(weights), recipe.steps, p=weights / weights.sum())
        self._sources = by_step.repeat(recipe.accumulate)

    def __getitem__(self, number: int) -> Batch:
        recipe, at = self._recipe, int(self._sources[number])
        source, questions = recipe.sources[at], self._questions[at]
        first = source.questions * np.count_nonzero(self._sources[:number] == at)
        epochs, places = np.divmod(first + np.arange(source.questions), len(questions))
        orders = {epoch: self._order(at, epoch) for epoch in {*epochs}}
        step = number // recipe.accumulate
        size = np.random.default_rng([recipe.seed, step]).choice(recipe.pool_sizes)
        rng = np.random.default_rng([recipe.seed, at, number, 1])
        chosen = (questions[orders[epoch][n]] for epoch, n in zip(epochs, places, strict=True))
        others = questions if rng.random() < UNRELATED_SHARE else []
        examples = [self._augmented(sample, source, others, size, rng) for sample in chosen]
        return Batch(examples, source.quotations, number / len(self._sources), number)

    def as_queried(self, sample: Sample) -> Example:
        """With no augmentation."""
        question = sample[1]
        hits, row = question.hits[: self._settings.k], question.row
        return self._example(sample, row.history, row.question, hits, self._settings.gamma)

    def _length(self, sample: Sample, source: ReaderSource) -> int:
        """Of its row, as far as that is known beforehand."""
        corpus, question = sample
        length = len(
            self._turns(question.row.history) + self._prompts.question(question.row.question)
        )
        if question.evidence and source.quotations > (question.row.form == "passage"):
            chunk, number = question.evidence[0]
            length += int((corpus.sentences[chunk].owners == number + 1).sum())
        return length

    def _order(self, source: int, epoch: int) -> np.ndarray:
        """Shuffled, but with a batch's questions of like length, to save padding."""
        lengths = self._lengths[source]
        order = np.random.default_rng([self._recipe.seed, source, epoch]).permutation(len(lengths))
        together = SORTED_BATCHES * self._recipe.sources[source].questions
        return order[np.lexsort((lengths[order], np.arange(len(order)) // together))]

    def _augmented(
        self,
        sample: Sample,
        source: ReaderSource,
        others: Sequence[Sample],
        size: int,
        rng: np.random.Generator,
    ) -> Example:
        question = sample[1]
        gold = {chunk for chunk, _ in question.evidence}
        hits = question.hits[:size]
        if rng.random() < self._recipe.without_gold:
            hits = [hit for hit in question.hits if hit[0] not in gold][:size] or hits
        elif gold and gold.isdisjoint(dict(hits)) and rng.random() < GOLD_ADDED:
            hits = [*hits[:-1], (question.evidence[0][0], hits[-1][1])]
        gamma = self._settings.gamma * rng.lognormal(0, GAMMA_SPREAD)

        text = question.row.question
        if question.row.continuation:
            return self._example(sample, [], text, hits, gamma)
        if source.files and rng.random() < CASUAL_SHARE:
            text = text.lower().rstrip("? ") or text
        history = question.row.history
        if others:
            unrelated = others[int(rng.integers(len(others)))][1].row
            said = unrelated.answer or "".join(passage.text for passage in unrelated.passages)
            history = [Turn(unrelated.question, said), *history]
        return self._example(sample, history, text, hits, gamma * (rng.random() > UNIFORM_SHARE))

    def _turns(self, history: Sequence[Turn]) -> list[int]:
        turns = (self._prompts.turn(it.question, it.answer) for it in history[-HISTORY_TURNS:])
        return [*chain(*turns)]

    def _example(
        self,
        sample: Sample,
        history: Sequence[Turn],
        text: str,
        hits: Sequence[tuple[int, float]],
        gamma: float,
    ) -> Example:
        chunks, scores = zip(*reversed(hits), strict=True)
        evidence = [place for place in sample[1].evidence if place[0] in chunks]
        earlier, relevance = self._turns(history), from_logits(gamma * np.array(scores))
        prompts = self._prompts
        encode = prompts.tokenizer.encode if sample[1].row.continuation else prompts.question
        prompt = earlier + encode(text)
        return Example(*sample, prompt, len(earlier), [*chunks], relevance, evidence)
