"""Running one example through the pipeline of `query`, and scoring what comes back."""

import math
import time
from collections.abc import Sequence
from itertools import permutations
from random import Random
from statistics import mode

import numpy as np

from statecache.answer import Turn
from statecache.arrays import Tokens
from statecache.compose.mixing import Composed
from statecache.decode.answer_generator import NOT_FINITE
from statecache.engine.chunk_encoder import ChunkEncoder
from statecache.engine.interface import EncodedChunk, Stream
from statecache.errors import ModelError
from statecache.eval.metrics import contains, exact_match, f1, order_scores
from statecache.eval.plan import Variant
from statecache.eval.results import Outcome
from statecache.eval.tasks.task import ChoiceTask, Example, RetrievalTask
from statecache.model.state import State
from statecache.progress import SILENT
from statecache.query.choose import Chooser, SetPrompts, likeliest
from statecache.query.context import Context, attribute_answer
from statecache.query.follow_up import Thread
from statecache.query.query import Answerer
from statecache.query.states import Misses, StateLoader
from statecache.retrieve.hybrid import Selected
from statecache.session import Session
from statecache.settings import TEXT_METHODS
from statecache.store.chunks import Chunk
from statecache.store.store import Store

TextIds = dict[str, int]  # of chunks' texts, by digest, in order


class TimedLoader(StateLoader):
    """Counts the encoding of missing states apart, so that it is no part of a question's cost."""

    def __init__(self, store: Store, encoder: ChunkEncoder) -> None:
        super().__init__(store, encoder, SILENT)
        self.prefix(Misses())
        self.tokens, self.seconds = 0, 0.0

    def _read(self, chunks: Sequence[Chunk], misses: Misses) -> dict[str, EncodedChunk]:
        own, started = Misses(), time.perf_counter()
        encodings = super()._read(chunks, own)
        if own.tokens_read:
            self.tokens += own.tokens_read
            self.seconds += time.perf_counter() - started
        return encodings


class _TimedContext(Context):
    compose_ms = 0.0  # of the first `open` that has chunks

    def open(self, only: Sequence[int] | None = None) -> tuple[Stream, list[int]]:
        started = time.perf_counter()
        opened = super().open(only)
        if not self.compose_ms and only != []:
            self.compose_ms = 1000 * (time.perf_counter() - started)
        return opened


class _StatesOnlyContext(_TimedContext):
    def _compose(self, composed: Sequence[int]) -> State | Composed:
        return super()._compose(composed)._replace(attended=self._prefix.attended)


class Evaluator:
    """Of one row. `documents` maps each of the dataset's documents to its chunks."""

    def __init__(
        self,
        variant: Variant,
        session: Session,
        states: TimedLoader,
        documents: dict[str, TextIds],
        seed: int,
    ) -> None:
        self._task, self._has_context = variant.task, variant.settings.get("k") != 0
        self._encoder, self._states, self._documents = session.encoder, states, documents
        self._answerer = Answerer(session, SILENT, many=True, states=states)
        self._rng = Random(seed)
        self._orders = self._task.orders if isinstance(self._task, ChoiceTask) else 0
        self._chooser = Chooser(session.encoder) if self._orders else None

    def evaluate(self, example: Example) -> Outcome:
        wanted = next(iter(example.answers), " AND ".join(map(" OR ".join, example.must)))
        outcome = Outcome(example.question, example.kind, wanted)
        if self._task.is_search_only():
            return self._search(example, outcome)
        if example.first:
            first = self._answerer.answer(example.first, example.history)
            example = example._replace(
                history=[*example.history, Turn(first.question, first.answer)]
            )

        started, encoding_s = time.perf_counter(), self._states.seconds
        is_generated = self._task.scoring in ("answer", "verdict")
        ranked = (self._generate if is_generated else self._score_likelihoods)(example, outcome)
        encoding_s = self._states.seconds - encoding_s
        outcome.latency_ms = 1000 * (time.perf_counter() - started - encoding_s)
        if not all(map(math.isfinite, outcome.scores.values())):
            raise ModelError(NOT_FINITE)

        chunks = [each.hit.chunk for each in ranked]
        outcome.chunks = len(chunks)
        if example.gold and isinstance(self._task, RetrievalTask):
            outcome.recall = 100.0 * self._task.is_found(example, chunks)
            outcome.recall_at_5 = 100.0 * self._task.is_found(example, chunks[:5])
        if example.gold and self._encoder.settings.compose not in TEXT_METHODS:
            gold = (each for each in ranked if self._task.is_gold(example, each.hit.chunk))
            outcome.gold_weight = 100.0 * sum(each.relevance for each in gold)
        return outcome

    def _search(self, example: Example, outcome: Outcome) -> Outcome:
        """Recall of the gold chunk, and of any chunk of its document."""
        started, k = time.perf_counter(), self._encoder.settings.k
        hits = self._answerer.selector.searcher.hits(example.question, max(k, 5))
        outcome.latency_ms = 1000 * (time.perf_counter() - started)
        chunks, is_found = [hit.chunk for hit in hits], self._task.is_found
        gold = self._text_ids(example.gold)
        outcome.scores = {
            "top_5": 100.0 * is_found(example, chunks[:5]),
            "top_1": 100.0 * is_found(example, chunks[:1]),
            "document_top_5": 100.0 * any(chunk.text_digest in gold for chunk in chunks[:5]),
        }
        outcome.chunks = len(chunks[:k])
        outcome.recall = 100.0 * is_found(example, chunks[:k])
        outcome.recall_at_5 = outcome.scores["top_5"]
        return outcome

    def _select(self, example: Example, thread: Thread, misses: Misses) -> list[Selected]:
        """In composition order."""
        selector, task, question = self._answerer.selector, self._task, thread.in_full
        if not isinstance(task, RetrievalTask):
            if not (pool := self._text_ids(example.pool)):
                return []
            hits = selector.searcher.hits(question, len(pool), among=[*pool.values()])
            kept = {hit.chunk.text_digest: hit for hit in hits[: task.most_chunks()]}
            return selector.weigh(question, [kept[it] for it in pool if it in kept], misses)
        if not self._has_context:
            return []
        if task.has_oracle_retrieval():
            own = [*self._text_ids(example.gold).values()]
            hits = selector.searcher.hits(question, len(own), among=own)
            gold = [hit for hit in hits if task.is_gold(example, hit.chunk)]
            return selector.weigh(question, (gold or hits)[:1], misses)
        selected = selector.retrieve(thread, misses, self._text_ids(example.excluded))
        if task.order == "shuffled":
            self._rng.shuffle(selected)
        return selected[::-1] if task.order == "best-first" else selected

    def _text_ids(self, documents: Sequence[str]) -> TextIds:
        """A repeated text keeps its first place."""
        each = (self._documents.get(document, {}) for document in documents)
        return {digest: text_id for ids in each for digest, text_id in ids.items()}

    def _generate(self, example: Example, outcome: Outcome) -> list[Selected]:
        """Fills in `outcome`, and returns the chunks, best first."""
        selected: list[Selected] = []

        def select(thread: Thread, misses: Misses) -> list[Selected]:
            selected.extend(self._select(example, thread, misses))
            return selected

        answer = self._answerer.answer(example.question, example.history, select=select)
        outcome.given, outcome.confidence = answer.answer, answer.confidence
        outcome.scores = self._score_answer(example, answer.answer, answer.declined)
        outcome.tokens_read, outcome.compose_ms = answer.tokens.read, answer.timing_ms.compose
        if not self._answerer.extractor:
            return _best_first(selected)
        ranking = [source.id for source in answer.sources]  # a reader ranks them itself
        return sorted(selected, key=lambda each: ranking.index(each.hit.chunk.id))

    def _score_answer(self, example: Example, text: str, declined: bool) -> dict[str, float]:
        """Only the scores that apply to this example, which is what each mean is taken over."""
        answered = not declined
        if not example.is_answerable:
            if self._task.scoring == "verdict":
                return {"wrong": 100.0 * answered, "declined_unanswerable": 100.0 * declined}
            names = ("f1", "exact_match", "contains", "declined_unanswerable")
            return dict.fromkeys(names, 100.0 * declined)  # as QuAC scores it
        scores = {}
        if self._task.scoring == "verdict":
            right = answered and self._task.is_right(example, text)
            scores = {"right": 100.0 * right, "wrong": 100.0 * (answered and not right)}
        given, *accepted = map(self._task.normalised, (text, *example.answers))
        for metric in (f1, exact_match, contains) if accepted else ():
            scores[metric.__name__] = 100.0 * answered * metric(given, accepted)
        return scores | {"declined": 100.0 * declined}

    def _score_likelihoods(self, example: Example, outcome: Outcome) -> list[Selected]:
        """As `_generate`, for the tasks that generate nothing."""
        selected = self._select(example, Thread(example.question), misses := Misses())
        context_type = _StatesOnlyContext if self._task.has_states_only() else _TimedContext
        context = context_type(self._encoder, self._states, selected, misses)
        prompt = self._prompt(example.question)
        answer = self._encoder.prompts.answer(example.answers[0])
        outcome.tokens_read = len(prompt)
        if self._task.scoring == "perplexity":
            outcome.scores["log_perplexity"] = -context.log_likelihood(prompt, answer) / len(answer)
        elif self._task.scoring == "attribution":
            # Precision at 1 for the reference answer, so that wrong answers do not blur it.
            found = [*filter(None, attribute_answer(context, len(selected), prompt, answer))]
            is_gold = [100.0 * self._task.is_gold(example, each.hit.chunk) for each in selected]
            for kind in ("leave_one_in", "leave_one_out"):
                outcome.scores[kind] = is_gold[np.argmax([getattr(each, kind) for each in found])]
            outcome.chance = sum(is_gold) / len(is_gold)
        elif self._chooser:
            self._choose_in_orders(example, self._chooser, outcome)
        else:
            self._choose(example, context, outcome)
        outcome.tokens_read += context.read_tokens
        outcome.compose_ms = context.compose_ms
        return _best_first(selected)

    def _choose(self, example: Example, context: Context, outcome: Outcome) -> None:
        """By likelihood per character, which no tokenizer affects."""
        tokens, options = self._encoder.prompts.answer, example.options
        asked = [(self._prompt(example.question + it.prefix), tokens(it.text)) for it in options]
        lengths = [len(option.text) or 1 for option in options]
        likelihoods = np.divide(context.log_likelihoods(asked), lengths)
        best = int(np.argmax(likelihoods))
        accuracy = 100.0 * (best == example.label) if math.isfinite(likelihoods[best]) else math.nan
        text, prefix = example.options[best]
        outcome.scores = {"accuracy": accuracy}
        outcome.given, outcome.chance = prefix.strip() or text, 100 / len(likelihoods)

    def _choose_in_orders(self, example: Example, chooser: Chooser, outcome: Outcome) -> None:
        """As `choose` picks, with the options in the prompt (Set-LLM, arXiv 2505.15433)."""
        options = [option.text for option in example.options]
        picks = picks_in_orders(chooser, example.question, options, self._orders)
        outcome.scores = order_scores(picks, example.answers[0])
        outcome.given, outcome.chance = mode(picks), 100 / len(options)
        prompts = SetPrompts(self._encoder.model, self._encoder.settings)
        arranged = prompts.arrange(example.question, options, options[:1])
        outcome.tokens_read = int(arranged.sources[0]) + 1  # the index of the prompt's last token

    def _prompt(self, question: str) -> Tokens:
        prompts = self._encoder.prompts
        return prompts.question(question) or prompts.tokenizer.encode("\n")


def picks_in_orders(
    chooser: Chooser, question: str, options: Sequence[str], limit: int
) -> list[str]:
    """In every order, or in a random `limit` of them if there are more."""
    if math.factorial(len(options)) <= limit:
        orders = {*permutations(range(len(options)))}
    else:
        rng, orders = Random(question), set()
        while len(orders) < limit:
            orders.add(tuple(rng.sample(range(len(options)), len(options))))
    listed = [[options[at] for at in order] for order in sorted(orders)]
    return [*map(likeliest, listed, chooser.in_orders(question, listed))]


def _best_first(selected: Sequence[Selected]) -> list[Selected]:
    return sorted(selected, key=lambda each: (each.relevance, each.hit.score), reverse=True)
