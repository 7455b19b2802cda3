"""Chunks and questions. Batch n depends on the seed and n alone, so a run resumes exactly.

Each chunk is read once and serves twice: as the gold chunk of its own questions, and as a
distractor for the questions of the other chunks in its pool.
"""

from collections.abc import Sequence
from itertools import chain, cycle, islice
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from statecache.config import Settings
from statecache.corpus.chunker import Span
from statecache.errors import ModelError
from statecache.measure.datasets import Paragraph
from statecache.model.folder import Model
from statecache.model.tokenizer import Prompts
from statecache.train.cloze import Cloze
from statecache.train.lookalikes import Lookalikes
from statecache.train.recipe import Recipe
from statecache.train.sources import LoadedSource, draw_excerpt

NEIGHBOURHOOD = 8  # a pool's paragraphs lie this close, which makes its distractors hard
LANGUAGE_SHARE = 0.5  # of unlabelled tokens get a next-token loss; logits are dear
CASUAL_SHARE = 0.15  # of questions are in lower case, with no question mark


class Batch(NamedTuple):
    chunk_tokens: Tensor  # (chunks, chunk_tokens)
    chunk_lengths: Tensor  # (chunks,)
    language_positions: Tensor  # into the flattened chunk_tokens: where the next token is scored
    pools: Tensor  # (pool_size, questions): the chunks to compose, the most relevant last
    relevance: Tensor  # (pool_size, questions)
    question_tokens: Tensor  # (questions, question_tokens): question, answer, end
    answer_positions: Tensor  # into the flattened question_tokens, likewise
    answer_weights: Tensor  # one for each of those
    labelled: Tensor  # (questions,): written by a person, and answerable


class _Asked(NamedTuple):
    prompt: list[int]
    answer: list[int]
    labelled: bool


class Batches(torch.utils.data.Dataset[Batch]):
    def __init__(
        self, recipe: Recipe, model: Model, settings: Settings, sources: Sequence[LoadedSource]
    ) -> None:
        self._recipe, self._shape, self._sources = recipe, recipe.batches, sources
        self._chunk_tokens = settings.chunk_tokens
        self.prompts = Prompts(model.tokenizer, settings)
        if not model.tokenizer.control_ids:
            raise ModelError(f"{model.tokenizer.path} has no token to end an answer: add one")
        self._end = (model.tokenizer.encode(settings.stop) or model.tokenizer.control_ids)[0]
        self._cloze = Cloze(q for source in sources for p in source.paragraphs for q in p.qas)
        swapping = self._shape.reword or any(source.recipe.disguise for source in sources)
        self._lookalikes = Lookalikes(model) if swapping else None

    def __getitem__(self, step: int) -> Batch:
        rng = Random(f"{self._recipe.seed}:{step}")
        shape, pool_size = self._shape, rng.choice(self._shape.pool_sizes)
        rows: list[list[int]] = []
        answer_positions: list[int] = []
        chunks, language_positions, answer_weights = [], [], []
        pools, relevances, labelled = [], [], []
        for index, (source, paragraph) in enumerate(self._draw_paragraphs(pool_size, rng)):
            tokens, questions = self._example(paragraph, source.recipe.disguise, rng)
            chunks.append(tokens)
            if not paragraph.qas:
                first = index * self._chunk_tokens
                places = range(first, first + len(tokens) - 1)
                language_positions += rng.sample(places, int(LANGUAGE_SHARE * len(places)))
            for asked in questions:
                answerable = pool_size == 1 or rng.random() >= shape.unanswerable
                relevance = _draw_relevance(pool_size, index % pool_size, answerable, rng)
                order = np.argsort(relevance)
                pools.append(order + index - index % pool_size)
                relevances.append(relevance[order])
                labelled.append(asked.labelled and answerable)

                target = [*(asked.answer if answerable else []), self._end]
                first = len(rows) * shape.question_tokens + len(asked.prompt) - 1
                answer_positions += range(first, first + len(target))
                answer_weights += [2.0] + [1.0] * (len(target) - 1)  # the start is the hard part
                rows.append(asked.prompt + target)
        return Batch(
            _padded(chunks, self._chunk_tokens),
            torch.tensor([len(chunk) for chunk in chunks]),
            torch.tensor(language_positions, dtype=torch.long),
            torch.tensor(np.stack(pools, 1)),
            torch.tensor(np.stack(relevances, 1), dtype=torch.float32),
            _padded(rows, shape.question_tokens),
            torch.tensor(answer_positions),
            torch.tensor(answer_weights),
            torch.tensor(labelled),
        )

    def _draw_paragraphs(self, pool_size: int, rng: Random) -> list[tuple[LoadedSource, Paragraph]]:
        weights = [source.recipe.weight for source in self._sources]
        drawn = []
        for source in rng.choices(self._sources, weights, k=self._shape.chunks // pool_size):
            first, count = rng.randrange(len(source.paragraphs)), len(source.paragraphs)
            for offset in rng.sample(range(max(NEIGHBOURHOOD, pool_size)), pool_size):
                drawn.append((source, source.paragraphs[(first + offset) % count]))
        return drawn

    def _example(
        self, paragraph: Paragraph, disguise: float, rng: Random
    ) -> tuple[list[int], list[_Asked]]:
        """One chunk's tokens and its questions: the labelled ones, filled up with made ones."""
        tokenizer, separator = self.prompts.tokenizer, self.prompts.separator
        room = self._chunk_tokens - len(separator)
        limit = room if rng.random() < 0.75 else rng.randint(room // 6, room)
        excerpt = draw_excerpt(paragraph, limit, tokenizer.count, rng)
        tokens, spans = tokenizer.encode_with_spans(excerpt.text)
        tokens, spans = tokens[:room], spans[:room]

        written = rng.sample(excerpt.questions, len(excerpt.questions))
        made = self._cloze.ask(excerpt.text, excerpt.sentences, rng)
        candidates = chain(((*q, True) for q in written), ((*q, False) for q in made))
        fitting = filter(None, (self._ask(*q, tokens, spans, rng) for q in candidates))
        wanted = self._shape.questions_per_chunk
        blank = _Asked(self.prompts.question("What?")[: self._shape.question_tokens - 1], [], False)
        questions = list(islice(cycle(list(islice(fitting, wanted)) or [blank]), wanted))

        swaps = self._lookalikes.disguise(tokens, disguise, rng) if self._lookalikes else {}
        return _swapped(tokens, swaps) + separator, [
            _Asked(_swapped(q.prompt, swaps), _swapped(q.answer, swaps), q.labelled)
            for q in questions
        ]

    def _ask(
        self,
        question: str,
        answer_span: Span,
        labelled: bool,
        tokens: list[int],
        spans: list[Span],
        rng: Random,
    ) -> _Asked | None:
        """The answer is the chunk's own tokens, which is all that span decoding can produce."""
        start, end = answer_span
        answer = [
            token for token, (a, b) in zip(tokens, spans, strict=True) if a < end and b > start
        ]
        if rng.random() < CASUAL_SHARE:
            question = question.lower().rstrip("? ")
        prompt = self.prompts.question(question)
        if self._lookalikes and not labelled:
            prompt = self._lookalikes.reword(prompt, self._shape.reword, rng)
        fits = len(prompt) + len(answer) < self._shape.question_tokens
        return _Asked(prompt, answer, labelled) if answer and fits and end <= spans[-1][1] else None


def _swapped(tokens: list[int], swaps: dict[int, int]) -> list[int]:
    return [swaps.get(token, token) for token in tokens]


def _draw_relevance(pool_size: int, gold: int, answerable: bool, rng: Random) -> np.ndarray:
    """Like a retriever's: from flat to sharp, with the gold chunk on top three times in four."""
    scores = np.array([rng.gauss(1.5 * (k == gold), 1) for k in range(pool_size)])
    relevance = np.exp(scores * max(0, rng.uniform(-0.2, 1.4)))
    relevance[gold] *= answerable
    return relevance / relevance.sum()


def _padded(rows: list[list[int]], width: int) -> Tensor:
    return torch.from_numpy(np.array([row + [0] * (width - len(row)) for row in rows]))
