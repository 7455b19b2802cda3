"""A reader's loss. From the composed chunks and the question it learns

    to point     at the sentence that answers, or at none
    the form     of the answer: a span, a passage, or yes or no
    the span     if there is one; and else a phrase of the answer, which weighs less
    to check     a quoted sentence: whether it answers, and whether it says yes or no

The wrong sentences that it checks are drawn from its own pointer, as those are what it will meet.
In PICASO's task it learns only to continue a passage.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from statecache.compose.pointer import (
    FORMS,
    POINTING_TOKENS,
    Regions,
    region_logits,
    summary_logits,
)
from statecache.decode.sentences import quotation
from statecache.model.tokenizer import Prompts
from statecache.train.reader.corpus import Place
from statecache.train.reader.dataset import Batch, Example
from statecache.train.reader.model import TrainableReader
from statecache.train.reader.network import Heads, Pools, Rows, round_up
from statecache.train.reader.pools import PoolBuilder

FORM_WEIGHT, CHECK_WEIGHT, POLARITY_WEIGHT = 0.3, 0.6, 2.0
SPAN_WEIGHT, AUXILIARY_WEIGHT = 0.5, 0.15  # of each token
MAX_SPAN_TOKENS = 20
# In a conversion: between these shares of the run gates are pushed shut, and after it they are set.
CLOSING, GATE_COST = (0.15, 0.8), 0.012
ROUND_TOKENS, ROUND_OTHERS = 16, 4


class Losses(NamedTuple):
    total: Tensor
    reported: Tensor  # the pointer's for each example, or the mean log-perplexity
    is_right: Tensor  # (examples,): the pointer's likeliest region is evidence, or rightly none


@dataclass
class _Row:
    """A prompt, and branches that each go on from it."""

    tokens: list[int]
    branches: list[int] = field(default_factory=list)  # the length of each
    targets: list[tuple[int, int, float]] = field(default_factory=list)  # place, token, weight
    checks: list[tuple[int, bool]] = field(default_factory=list)

    def add(self, given: list[int], answer: Sequence[int], weight: float) -> int:
        """Returns the place of the token before the answer."""
        prompt_end, first = len(self.tokens) - sum(self.branches) - 1, len(self.tokens)
        fed = [*given, *answer[:-1]]
        places = [prompt_end, *range(first, first + len(fed))][len(given) :]
        self.targets += [(at, token, weight) for at, token in zip(places, answer, strict=False)]
        self.tokens += fed
        self.branches.append(len(fed))
        return places[0]


class Objective:
    def __init__(self, model: TrainableReader, pools: PoolBuilder, prompts: Prompts) -> None:
        self._model, self._network, self._tensor = model, model.network, model.network.tensor
        self.pools, self._prompts = pools, prompts

    def __call__(self, batch: Batch) -> Losses:
        heads = self._model.heads(hard_gates=batch.progress > CLOSING[1])
        return self.losses(batch, heads, *self.pools(batch.examples, heads))

    def losses(self, batch: Batch, heads: Heads, pools: Pools, regions: Regions) -> Losses:
        examples = batch.examples
        if examples[0].question.row.continuation:  # a batch is of one source
            return self._continuation_losses(examples, heads, pools, regions)
        gold = [[_region(it, place) for place in it.evidence] or [0] for it in examples]
        rows = [_Row([*example.prompt]) for example in examples]
        if batch.quotations > 1:
            with torch.no_grad():
                guesses = self._forward(examples, rows, heads, pools, regions)[1].cpu().numpy()
            rng = np.random.default_rng(batch.seed)
            for example, row, guess in zip(examples, rows, guesses, strict=True):
                self._add_checks(example, row, guess, batch.quotations, rng)
        for example, row in zip(examples, rows, strict=True):
            if not example.evidence:
                continue
            if batch.quotations == 1 and (quoted := self._answer(example, is_quoted=True))[0]:
                row.add(self._quotation(example, example.evidence[0]), *quoted)
            row.add([], *self._answer(example, is_quoted=False))

        residuals, logits = self._forward(examples, rows, heads, pools, regions)
        logprobs = logits.log_softmax(-1)
        # Any sentence of the evidence will do, but that with the key is best.
        by_example = zip(logprobs, gold, strict=True)
        pointer = -torch.stack([(own[at].logsumexp(0) + own[at[0]]) / 2 for own, at in by_example])
        total = (pointer.sum() + self._other_losses(examples, rows, residuals, heads)) / len(rows)
        if heads.gates is not None and batch.progress > CLOSING[0]:
            total = total + GATE_COST * heads.gates.sum()
        is_right = [best in at for best, at in zip(logits.argmax(-1).tolist(), gold, strict=True)]
        return Losses(total, pointer.detach(), torch.tensor(is_right))

    def _continuation_losses(
        self, examples: Sequence[Example], heads: Heads, pools: Pools, regions: Regions
    ) -> Losses:
        rows = [_Row([*example.prompt]) for example in examples]
        for example, row in zip(examples, rows, strict=True):
            tokens = self._prompts.answer(example.question.row.continuation)
            row.add([], tokens, 1 / len(tokens))
        residuals, _ = self._forward(examples, rows, heads, pools, regions)
        total = self._other_losses(examples, rows, residuals, heads) / len(rows)
        return Losses(total, total.detach(), torch.empty(0))

    def _answer(self, example: Example, *, is_quoted: bool) -> tuple[list[int], float]:
        """Its tokens, and the weight of each."""
        row, key, end = example.question.row, example.question.key, self._prompts.end
        assert end is not None
        if row.form == "yes-no":
            said = self._prompts.answer(str(row.answer).capitalize())[:1]
            return (said, POLARITY_WEIGHT) if is_quoted else ([*said, end], AUXILIARY_WEIGHT)
        has_key = key and example.evidence[0] == example.question.evidence[0]
        if not has_key or (is_quoted and row.form != "span"):
            return [], 0
        weight = SPAN_WEIGHT if row.form == "span" else AUXILIARY_WEIGHT
        return [*key, end][:MAX_SPAN_TOKENS], weight

    def _quotation(self, example: Example, place: Place) -> list[int]:
        chunk, sentences = example.corpus.chunks[place[0]], example.corpus.sentences[place[0]]
        return quotation(chunk, sentences, place[1], self._prompts)

    def _add_checks(
        self,
        example: Example,
        row: _Row,
        logits: np.ndarray,
        count: int,
        rng: np.random.Generator,
    ) -> None:
        corpus, must = example.corpus, example.question.row.must

        def may_answer(place: Place) -> bool:
            """Though it is not the evidence that was labelled."""
            start, end = corpus.sentences[place[0]].spans[place[1]]
            text, asked = corpus.chunks[place[0]].text[start:end], example.question.row
            phrases = [phrase for phrase, *_ in must] or [asked.answer or ""]
            has_all = asked.form != "yes-no" and all(it and it in text for it in phrases)
            return has_all or place in example.question.evidence

        if example.evidence:
            answer = self._answer(example, is_quoted=True)
            at = row.add(self._quotation(example, example.evidence[0]), *answer)
            row.checks.append((at, True))
        places = [
            (chunk, number)
            for chunk in example.chunks
            for number in range(len(corpus.sentences[chunk].spans))
        ]
        drawn = logits[[_region(example, place) for place in places]] + rng.gumbel(size=len(places))
        wrong = (places[at] for at in np.argsort(-drawn) if not may_answer(places[at]))
        for place in islice(wrong, count - 1):
            row.checks.append((row.add(self._quotation(example, place), [], 0), False))

    def _other_losses(
        self,
        examples: Sequence[Example],
        rows: Sequence[_Row],
        residuals: Tensor,
        heads: Heads,
    ) -> Tensor:
        pointer, total = self._model.pointer(heads), residuals.new_zeros(())
        firsts = np.cumsum([0, *(len(row.tokens) for row in rows)])
        placed = [*zip(examples, rows, firsts, strict=False)]
        if forms := [
            (first + len(example.prompt) - 1, FORMS.index(example.question.row.form))
            for example, _, first in placed
            if example.question.evidence
        ]:
            at, form = map(self._tensor, zip(*forms, strict=True))
            logits = summary_logits(pointer, residuals[at]).forms
            total = total + FORM_WEIGHT * F.cross_entropy(logits, form, reduction="sum")
        if checks := [(first + at, it) for _, row, first in placed for at, it in row.checks]:
            at, answers = map(self._tensor, zip(*checks, strict=True))
            logits = summary_logits(pointer, residuals[at]).supported
            losses = F.binary_cross_entropy_with_logits(logits, answers.float(), reduction="sum")
            total = total + CHECK_WEIGHT * losses
        if targets := [(first + at, *it) for _, row, first in placed for at, *it in row.targets]:
            targets += [(0, 0, 0.0)] * (-len(targets) % ROUND_OTHERS)
            at, tokens, weights = map(self._tensor, zip(*targets, strict=True))
            losses = F.cross_entropy(self._network.logits(residuals[at]), tokens, reduction="none")
            total = total + losses @ weights.float()
        return total

    def _forward(
        self,
        examples: Sequence[Example],
        rows: Sequence[_Row],
        heads: Heads,
        pools: Pools,
        regions: Regions,
    ) -> tuple[Tensor, Tensor]:
        """The residuals of the rows' tokens, one row after another; and the pointer's logits."""
        asked = np.array([len(example.prompt) for example in examples])
        lengths = np.array([len(row.tokens) for row in rows])
        firsts = np.cumsum(lengths) - lengths
        steps = np.arange(round_up(lengths.max(), ROUND_OTHERS))
        branch, offsets = np.full((2, len(rows), len(steps)), -1)
        for at, (row, count) in enumerate(zip(rows, asked, strict=True)):
            sizes = [count, *row.branches]
            branch[at, : lengths[at]] = np.repeat(np.arange(len(sizes)), sizes)
            own = (np.arange(size) + count * (n > 0) for n, size in enumerate(sizes))
            offsets[at, : lengths[at]] = np.concatenate([*own])
        is_token, spare = branch >= 0, (0, -lengths.sum() % ROUND_TOKENS)
        is_on_path = (branch[:, None] == 0) | (branch[:, None] == branch[:, :, None])
        earlier = np.array([example.earlier for example in examples])  # which do not point
        pointing = min(round_up((asked - earlier).max(), 4), POINTING_TOKENS)
        in_prompt = asked[:, None] + np.arange(-pointing, 0)
        packed = Rows(
            tokens=self._tensor(np.pad(np.concatenate([row.tokens for row in rows]), spare)),
            positions=F.pad((pools.positions[:, None] + self._tensor(offsets))[is_token], spare),
            packed=self._tensor((firsts[:, None] + steps) * is_token),
            unpacked=self._tensor(np.pad(np.flatnonzero(is_token), spare)),
            visible=self._tensor(is_on_path & (steps[:, None] >= steps)),
            prompts=self._tensor(in_prompt.clip(0) + len(steps) * np.arange(len(rows))[:, None]),
        )
        parameters, pointer = self._model.parameters, self._model.pointer(heads)
        prefix = self.pools.prefix
        residuals, attention = self._network.forward(parameters, heads, prefix, pools, packed)
        points = in_prompt >= earlier[:, None]
        shares = self._tensor(points / points.sum(1, keepdims=True)).float()
        no_answer = summary_logits(pointer, residuals[firsts + asked - 1]).no_answer
        return residuals, region_logits(pointer, attention, shares, regions, no_answer)


def _region(example: Example, place: Place) -> int:
    """As `regions_of` numbers them."""
    before = example.chunks[: example.chunks.index(place[0])]
    return 2 + place[1] + sum(1 + len(example.corpus.sentences[chunk].spans) for chunk in before)
