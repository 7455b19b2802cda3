"""Putting one example to the pipeline that `query` runs, and scoring what comes back."""

import math
import time
from collections.abc import Callable, Sequence
from random import Random
from statistics import mode
from typing import NamedTuple

import numpy as np

from statecache.answer import Answer
from statecache.arrays import Tokens
from statecache.engine.interface import Stream
from statecache.errors import ModelError
from statecache.eval.metrics import contains, exact_match, f1
from statecache.eval.orders import order_scores, picks_in_orders
from statecache.eval.plan import Variant
from statecache.eval.results import Outcome
from statecache.eval.stores import MeteredLoader, Shelf
from statecache.eval.tasks.task import ChoiceTask, Example, RetrievalTask
from statecache.progress import SILENT
from statecache.query.choose import Chooser, SetPrompts
from statecache.query.context import Context, attribute_answer
from statecache.query.query import Answerer
from statecache.query.states import Misses
from statecache.retrieve.hybrid import Selected
from statecache.session import Session
from statecache.settings import TEXT_METHODS

FIRST_SOURCES = 5


class _Marks(NamedTuple):
    scores: dict[str, float]
    given: str | None = None
    chance: float | None = None
    confidence: float | None = None
    ranking: list[str] | None = None  # the ids of the chunks, if the model has ranked them


class _Sitting(NamedTuple):
    marks: _Marks
    selected: Sequence[Selected]
    tokens_read: int
    compose_ms: float


class _TimedContext(Context):
    compose_ms = 0.0  # of the first opening that has chunks

    def open(self, only: Sequence[int] | None = None) -> tuple[Stream, list[int]]:
        started = time.perf_counter()
        opened = super().open(only)
        if not self.compose_ms and only != []:
            self.compose_ms = 1000 * (time.perf_counter() - started)
        return opened


class Examiner:
    def __init__(
        self, variant: Variant, session: Session, shelf: Shelf, states: MeteredLoader, seed: int
    ) -> None:
        self._task, self._has_context = variant.task, variant.settings.get("k") != 0
        self._encoder, self._shelf, self._states = session.encoder, shelf, states
        self._answerer = Answerer(session, SILENT, many=True, states=states)
        self._shuffler = Random(seed)
        self._orders = self._task.orders if isinstance(self._task, ChoiceTask) else 0
        self._chooser = Chooser(session.encoder) if self._orders else None

    def examine(self, example: Example) -> Outcome:
        started, encoding_s = time.perf_counter(), self._states.seconds
        is_answered = self._task.scoring in ("answer", "verdict")
        sit = self._generate if is_answered else self._weigh_likelihoods
        marks, selected, tokens_read, compose_ms = sit(example)
        latency_s = time.perf_counter() - started - (self._states.seconds - encoding_s)
        if not all(map(math.isfinite, marks.scores.values())):
            raise ModelError("the model's output is not finite: try --precision fp32")

        gold = [each.relevance for each in selected if self._task.is_gold(example, each.hit.chunk)]
        has_recall = example.gold and isinstance(self._task, RetrievalTask)
        has_weight = example.gold and self._encoder.settings.compose not in TEXT_METHODS
        ranked = sorted(selected, key=lambda each: (each.relevance, each.hit.score), reverse=True)
        if ranking := marks.ranking:
            ranked.sort(key=lambda each: ranking.index(each.hit.chunk.id))

        def recall(count: int) -> float | None:
            chunks = [each.hit.chunk for each in ranked[:count]]
            return 100.0 * self._task.is_found(example, chunks) if has_recall else None

        return Outcome(
            question=example.question,
            kind=example.kind,
            wanted=next(iter(example.answers), " AND ".join(map(" OR ".join, example.must))),
            given=marks.given,
            scores=marks.scores,
            chance=marks.chance,
            recall=recall(len(ranked)),
            recall_at_5=recall(FIRST_SOURCES),
            gold_weight=100.0 * sum(gold) if has_weight else None,
            chunks=len(selected),
            tokens_read=tokens_read,
            compose_ms=compose_ms,
            latency_ms=1000 * latency_s,
            confidence=marks.confidence,
        )

    def _select(self, example: Example, misses: Misses) -> list[Selected]:
        selector, task = self._answerer.selector, self._task
        if not isinstance(task, RetrievalTask):
            if not (pool := self._shelf.texts(example.pool)):
                return []
            hits = selector.searcher.hits(example.question, len(pool), among=[*pool.values()])
            by_digest = {hit.chunk.text_digest: hit for hit in hits}
            return selector.weigh(example.question, [by_digest[digest] for digest in pool], misses)
        if not self._has_context:
            return []
        if task.is_given_gold():
            own = [*self._shelf.texts(example.gold).values()]
            hits = selector.searcher.hits(example.question, len(own), among=own)
            gold = [hit for hit in hits if task.is_gold(example, hit.chunk)]
            return selector.weigh(example.question, (gold or hits)[:1], misses)
        selected = selector.retrieve(example.question, misses, self._shelf.texts(example.hidden))
        if task.order == "shuffled":
            self._shuffler.shuffle(selected)
        return selected[::-1] if task.order == "best-first" else selected

    def _generate(self, example: Example) -> _Sitting:
        selected: list[Selected] = []

        def select(question: str, misses: Misses) -> list[Selected]:
            selected.extend(self._select(example, misses))
            return selected

        answer = self._answerer.answer(example.question, select=select)
        marks = _Marks(self._scores(example, answer), answer.answer, confidence=answer.confidence)
        if self._answerer.pointing:
            marks = marks._replace(ranking=[source.id for source in answer.sources])
        return _Sitting(marks, selected, answer.tokens.read, answer.timing_ms.compose)

    def _scores(self, example: Example, answer: Answer) -> dict[str, float]:
        """Only those that apply to this example, which is what each mean is then taken over."""
        answered = not answer.declined
        if not example.is_answerable:
            return {"wrong": 100.0 * answered, "declined_unanswerable": 100.0 * answer.declined}
        scores = {}
        if self._task.scoring == "verdict":
            right = answered and self._task.is_right(example, answer.answer)
            scores = {"right": 100.0 * right, "wrong": 100.0 * (answered and not right)}
        for metric in (f1, exact_match, contains) if example.answers else ():
            scores[metric.__name__] = 100.0 * answered * metric(answer.answer, example.answers)
        return scores | {"declined": 100.0 * answer.declined}

    def _weigh_likelihoods(self, example: Example) -> _Sitting:
        selected = self._select(example, misses := Misses())
        context = _TimedContext(self._encoder, self._states, selected, misses)
        markers: dict[str, Callable[[], _Marks]] = {
            "perplexity": lambda: self._perplexity(example, context),
            "choice": lambda: self._choice(example, context),
            "attribution": lambda: self._attribution(example, context, selected),
        }
        marks = markers[self._task.scoring]()
        tokens_read = context.read_tokens + self._prompt_tokens(example)
        return _Sitting(marks, selected, tokens_read, context.compose_ms)

    def _prompt_tokens(self, example: Example) -> int:
        if not self._chooser:
            return len(self._prompt(example.question))
        prompts = SetPrompts(self._encoder.model, self._encoder.settings)
        options = [option.text for option in example.options]
        arranged = prompts.arrange(example.question, options, options[:1])
        return int(arranged.sources[0]) + 1  # the prompt's last token foretells an answer's first

    def _perplexity(self, example: Example, context: Context) -> _Marks:
        continuation = self._continuation(example.answers[0])
        likelihood = context.log_likelihood(self._prompt(example.question), continuation)
        return _Marks({"log_perplexity": -likelihood / len(continuation)})

    def _choice(self, example: Example, context: Context) -> _Marks:
        """As `choose` picks, or else by likelihood per character, which no tokenizer affects."""
        if self._chooser:
            options = [option.text for option in example.options]
            picks = picks_in_orders(self._chooser, example.question, options, self._orders)
            return _Marks(order_scores(picks, example.answers[0]), mode(picks), 100 / len(options))
        likelihoods = [
            context.log_likelihood(self._prompt(example.question + lead), self._continuation(text))
            / (len(text) or 1)
            for text, lead in example.options
        ]
        best = int(np.argmax(likelihoods))
        accuracy = 100.0 * (best == example.right) if math.isfinite(likelihoods[best]) else math.nan
        text, lead = example.options[best]
        return _Marks({"accuracy": accuracy}, lead.strip() or text, 100 / len(likelihoods))

    def _attribution(
        self, example: Example, context: Context, selected: Sequence[Selected]
    ) -> _Marks:
        """Precision at 1 for the reference answer, so that wrong answers do not blur it."""
        prompt, answer = self._prompt(example.question), self._continuation(example.answers[0])
        found = [each for each in attribute_answer(context, len(selected), prompt, answer) if each]
        is_gold = [100.0 * self._task.is_gold(example, each.hit.chunk) for each in selected]
        scores = {
            kind: is_gold[np.argmax([getattr(each, kind) for each in found])]
            for kind in ("leave_one_in", "leave_one_out")
        }
        return _Marks(scores, chance=sum(is_gold) / len(is_gold))

    def _prompt(self, question: str) -> Tokens:
        prompts = self._encoder.prompts
        return prompts.question(question) or prompts.tokenizer.encode("\n")

    def _continuation(self, text: str) -> Tokens:
        return self._encoder.prompts.answer(text)
