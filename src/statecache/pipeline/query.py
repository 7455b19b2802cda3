"""`query`: retrieve chunks, compose their states, and read only the question."""

import time
from collections.abc import Callable, Sequence
from math import inf

import msgspec
import numpy as np

from statecache.arrays import Floats
from statecache.compose.methods import method_named
from statecache.compose.mixing import check_method
from statecache.config import NO_RERANKER, TEXT_METHODS
from statecache.engine.hybrid import HybridStream
from statecache.errors import UsageError
from statecache.model.state import State, positions_left, zero_state
from statecache.pipeline.answer import (
    Answer,
    Timing,
    TokenCounts,
    Trace,
    WeighedSource,
)
from statecache.pipeline.attribute import attribute_answer
from statecache.pipeline.context import Context
from statecache.pipeline.growth import Growth
from statecache.pipeline.question import check_question
from statecache.pipeline.reader_reply import SPAN_TOKENS, Proposal, ReaderReplier, can_point
from statecache.pipeline.reply import Replier, Reply
from statecache.pipeline.search import describe
from statecache.pipeline.select import LEARNED, Selected, Selector
from statecache.pipeline.setup import Setup
from statecache.pipeline.states import States, Tally
from statecache.progress import Reporter

TRACED_TOKENS = 20

Select = Callable[[str, Tally], list[Selected]]


class Answerer:
    """Loads once, then answers any number of questions, none of which affects another's answer."""

    def __init__(
        self,
        setup: Setup,
        reporter: Reporter,
        chunk_ids: Sequence[str] = (),
        *,
        many: bool = False,
        states: States | None = None,
    ) -> None:
        """With `chunk_ids`, every question is answered from those, in that order.

        `many` trades a slower start for quicker answers.
        """
        clock = _Clock()
        self._reader, self._chunk_ids = setup.reader, chunk_ids
        self.settings = self._reader.settings
        _refuse_idle_flags(setup, bool(chunk_ids))
        check_method(self._reader.model.config, self.settings, "compose" in setup.choices.flags)
        self.states = states or States(setup.store, self._reader, reporter, keeps_stored=many)
        self.selector = Selector(setup, self.states, reporter, many)
        self._replier = Replier(self._reader.model, self.settings)
        self.pointing = None
        if (reader := self._reader.model.reader) and can_point(self.settings):
            self.pointing = ReaderReplier(
                reader, self._reader.prompts, self.settings, self._replier
            )
        if not chunk_ids:
            _ = self.selector.searcher
        if states is None:  # the first to use this engine pages it in
            self._reader.engine.stream(zero_state(self._reader.model.config)).feed([0])
        if self.settings.unmix and self.settings.decode == "free":
            reporter.warn("this model was trained to quote: expect little of --decode free")
        elif self.settings.unmix:
            _ = self._reader.model.weights.head
        self._startup_ms = clock.total()

    def answer(
        self,
        question: str,
        *,
        trace: bool = False,
        attribute: bool = False,
        select: Select | None = None,
        on_text: Callable[[str], None] | None = None,
    ) -> Answer:
        """`select` stands in for retrieval. `on_text` is given each new piece of the answer."""
        check_question(question)
        if attribute and self.settings.compose == "none":
            raise UsageError("--compose none uses no chunk: leave out --attribute")
        clock, timing, prompts = _Clock(), Timing(self._startup_ms), self._reader.prompts

        selected = (select or self._select)(question, tally := Tally())
        order = [*range(len(selected))][:: 1 if self._chunk_ids else -1]  # sources are best first
        timing.retrieve = clock.lap()

        context = Context(self._reader, self.states, selected, tally)
        timing.load = clock.lap()

        stream, as_text = context.open()
        timing.compose = clock.lap()

        growth = Growth(self.settings.stop if self.settings.decode == "free" else "", on_text)

        def show(text: str) -> None:
            timing.first_token = timing.first_token or clock.total()
            if not self.settings.min_confidence:  # or it may have to be taken back
                growth.grow(text)

        prompt, reply = [], Reply()
        if selected and self.pointing and isinstance(stream, HybridStream):
            prompt = prompts.question(question)
            reply, order = self.pointing.reply(question, selected, stream, bool(self._chunk_ids))
            show(reply.text)
            growth.finish(reply.text)
        elif selected or (self.settings.compose, self.settings.decode) == ("none", "free"):
            prompt = prompts.question(question)
            [logits] = stream.feed(as_text + prompt)
            room = positions_left(self._reader.model.config, context.tokens + len(prompt))
            listed = [selected[at] for at in order]
            reply = self._replier.reply(question, listed, stream, logits, show, room)
            growth.finish(reply.text)
        sources = [self._describe(each, tally) for each in selected]
        if attribute:
            said = (
                reply.tokens[:SPAN_TOKENS] if self.pointing else reply.tokens
            )  # it learnt no more
            attributions = attribute_answer(context, len(selected), prompt, said)
            for source, found in zip(sources, attributions, strict=True):
                source.attribution = found
        timing.total = clock.total()
        return Answer(
            question=question,
            answer=reply.text,
            declined=not reply.text,
            confidence=reply.confidence,
            quote=reply.quote,
            compose=self.settings.compose,
            backend=self._reader.engine.backend,
            sources=[sources[at] for at in order],
            tokens=TokenCounts(
                context.reused_tokens,
                context.read_tokens + len(prompt),
                len(reply.tokens),
                reply.checked_tokens,
            ),
            timing_ms=timing,
            trace=Trace(
                prompts.prefix, context.chunk_tokens(), prompt, _likeliest(reply.first_logprobs)
            )
            if trace
            else None,
        )

    def proposals(self, question: str) -> list[Proposal]:
        """Every answer that a reader weighs."""
        selected = self._select(question, tally := Tally())
        stream, _ = Context(self._reader, self.states, selected, tally).open()
        if not (selected and self.pointing and isinstance(stream, HybridStream)):
            return []
        return self.pointing.proposals(question, selected, stream)

    def composed(self, relevance: Sequence[float] | None) -> State:
        """Of the named chunks, which by default are equally relevant."""
        relevance = [1.0] * len(self._chunk_ids) if relevance is None else relevance
        if not 0 < len(relevance) == len(self._chunk_ids) or not all(
            0 < r < inf for r in relevance
        ):
            raise UsageError("give at least one chunk, and for each a positive relevance")
        by_id = dict(zip(self._chunk_ids, relevance, strict=True))
        named = self.selector.named(self._chunk_ids)
        selected = [each._replace(relevance=by_id[each.hit.chunk.id]) for each in named]
        return Context(self._reader, self.states, selected, Tally(), on_host=True).state()

    def _select(self, question: str, tally: Tally) -> list[Selected]:
        if self._chunk_ids:
            return self.selector.named(self._chunk_ids)
        return self.selector.retrieve(question, tally)

    def _describe(self, selected: Selected, tally: Tally) -> WeighedSource:
        fields = msgspec.structs.asdict(describe(selected.hit))
        fields["cached"] &= selected.hit.chunk.state_key not in tally.missed
        weighed = self.settings.compose not in TEXT_METHODS
        return WeighedSource(**fields, weight=selected.relevance if weighed else None)


def _likeliest(logprobs: Floats) -> list[tuple[int, float]]:
    ids = np.argsort(-logprobs, kind="stable")[:TRACED_TOKENS]
    return list(zip(ids.tolist(), logprobs[ids].tolist(), strict=True))


def _refuse_idle_flags(setup: Setup, chunks_are_named: bool) -> None:
    choices, settings = setup.choices, setup.reader.settings
    method = settings.compose
    if chunks_are_named:
        choices.forbid("k", "retriever", "path", "reranker", "candidates", because="with --chunk")
    if settings.weighting not in LEARNED and settings.reranker == NO_RERANKER:
        choices.forbid("candidates", because="without --reranker or a learned --weighting")
    if not settings.temperature:
        choices.forbid("seed", because="without --temperature")
    if method in TEXT_METHODS:
        given = (name for name in ("reread", "normalise") if choices.flags.get(name))
        choices.forbid(*given, because=f"to --compose {method}")
    if choices.flags.get("weighting", "uniform") != "uniform":
        if chunks_are_named:
            raise UsageError("--chunk weighs its chunks alike: leave out --weighting")
        if not method_named(method).weights:
            raise UsageError(f"--compose {method} has no weights: leave out --weighting")


class _Clock:
    def __init__(self) -> None:
        self._started = self._lap_started = time.perf_counter()

    def lap(self) -> float:
        started, self._lap_started = self._lap_started, time.perf_counter()
        return round(1000 * (self._lap_started - started), 3)

    def total(self) -> float:
        return round(1000 * (time.perf_counter() - self._started), 3)
