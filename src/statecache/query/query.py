"""`query`, from top to bottom: retrieve chunks and earlier turns, load and compose their states,
read the question, and answer. No chunk is read again.
"""

import time
from collections.abc import Callable, Sequence
from itertools import chain
from math import inf
from typing import NamedTuple

import msgspec
import numpy as np

from statecache.answer import (
    Answer,
    Quote,
    Source,
    Timing,
    TokenCounts,
    Trace,
    Turn,
    WeightedSource,
    check_question,
)
from statecache.arrays import Floats, log_softmax
from statecache.compose.methods import method_named
from statecache.compose.mixing import check_method
from statecache.decode.answer_extractor import SPAN_TOKENS, AnswerExtractor, Proposal, can_point
from statecache.decode.answer_generator import AnswerGenerator, Reply
from statecache.decode.generate import TextStreamer
from statecache.decode.sentences import goes_on
from statecache.engine.chunk_encoder import ChunkEncoder
from statecache.engine.hybrid import HybridStream
from statecache.engine.interface import Stream
from statecache.errors import UsageError
from statecache.model.state import State, positions_left, zero_state
from statecache.progress import Reporter
from statecache.query.context import Context, attribute_answer
from statecache.query.follow_up import Thread, follow
from statecache.query.search import describe
from statecache.query.select import LEARNED, Selector
from statecache.query.states import Misses, StateLoader
from statecache.query.vetoes import veto_question, veto_reply
from statecache.retrieve.hybrid import Hit, Selected
from statecache.session import Session
from statecache.settings import NO_RERANKER, TEXT_METHODS
from statecache.store.chunks import Chunk

TRACED_TOKENS = 20

Select = Callable[[Thread, Misses], list[Selected]]


class _Draft(NamedTuple):
    """What the model made of a question, before any veto."""

    reply: Reply
    order: list[int]  # of the selected chunks, as the reply would list them
    prompt: list[int]


class Answerer:
    """Loads once, then answers any number of questions, none of which affects another's answer."""

    def __init__(
        self,
        session: Session,
        reporter: Reporter,
        chunk_ids: Sequence[str] = (),
        *,
        many: bool = False,
        states: StateLoader | None = None,
    ) -> None:
        """With `chunk_ids`, every question is answered from those, in that order.

        `many` trades a slower start for quicker answers.
        """
        clock, encoder = _Clock(), session.encoder
        model, settings = encoder.model, encoder.settings
        _refuse_unused_flags(session, bool(chunk_ids))
        check_method(model.config, settings, "compose" in session.overrides.flags)
        self.settings, self._encoder, self._chunk_ids = settings, encoder, chunk_ids
        self._store = session.store
        self.states = states or StateLoader(session.store, encoder, reporter, keeps_stored=many)
        self.selector = Selector(session, self.states, reporter, many)
        self._generator, self.extractor = AnswerGenerator(model, settings), None
        if model.reader and can_point(settings):
            self.extractor = AnswerExtractor(
                model.reader, encoder.prompts, settings, self._generator
            )

        # Load everything now, so that it does not count towards the first question's time.
        if not chunk_ids:
            _ = self.selector.searcher
        if states is None:  # the first user of this engine loads it, and may warm it up
            stream = encoder.engine.stream(zero_state(model.config))
            if many:
                stream.feed([0])
        if settings.unmix and settings.decode == "free":
            reporter.warn("this model was trained to quote: expect little of --decode free")
        elif settings.unmix:
            _ = model.weights.head
        self._startup_ms = clock.total()

    def answer(
        self,
        question: str,
        history: Sequence[Turn] = (),
        *,
        trace: bool = False,
        attribute: bool = False,
        select: Select | None = None,
        on_text: Callable[[str], None] | None = None,
    ) -> Answer:
        """`select` stands in for retrieval. `on_text` is given each new piece of the answer."""
        check_question(question)
        settings, prompts = self.settings, self._encoder.prompts
        if attribute and settings.compose == "none":
            raise UsageError("--compose none uses no chunk: leave out --attribute")
        clock, timing, misses = _Clock(), Timing(self._startup_ms), Misses()
        streamer = TextStreamer(settings.stop if settings.decode == "free" else "", on_text)

        def show(text: str) -> None:
            timing.first_token = timing.first_token or clock.total()
            if not settings.min_confidence:  # otherwise the answer may yet be declined
                streamer.grow(text)

        veto = veto_question(settings, question)
        thread = Thread(question) if veto else self._follow(question, history)
        selected = [] if veto else (select or self._select)(thread, misses)
        timing.retrieve = clock.lap()

        context = Context(self._encoder, self.states, selected, misses)
        timing.load = clock.lap()

        opened = context.open()
        timing.compose = clock.lap()

        reply, order, prompt = self._draft(thread, selected, context, opened, show, trace)
        ranked = order if reply.quote else self._best_first(selected)
        chunks = [selected[at].hit.chunk for at in ranked]
        if veto := veto or veto_reply(settings, thread, reply, chunks):
            reply, order = Reply(first_logprobs=reply.first_logprobs), self._best_first(selected)
        streamer.finish(reply.text)

        sources = [self._describe(each, misses) for each in selected]
        if attribute:
            # A reader is trained to generate only the first tokens of a passage.
            scored = reply.tokens[:SPAN_TOKENS] if self.extractor else reply.tokens
            attributions = attribute_answer(context, len(selected), prompt, scored)
            for source, found in zip(sources, attributions, strict=True):
                source.attribution = found
        timing.total = clock.total()

        read, generated = context.read_tokens + len(prompt), len(reply.tokens)
        answer = Answer(
            question=question,
            answer=reply.text,
            declined=not reply.text,
            confidence=reply.confidence,
            quote=reply.quote,
            compose=settings.compose,
            backend=self._encoder.engine.backend,
            sources=[sources[at] for at in order],
            tokens=TokenCounts(context.reused_tokens, read, generated, reply.checked_tokens),
            timing_ms=timing,
            reason=veto.reason if veto else None,
            continuation=self._continuation(chunks, reply.quote) if reply.quote else None,
        )
        if trace:
            likeliest = _likeliest(reply.first_logprobs)
            answer.trace = Trace(prompts.prefix, context.chunk_tokens(), prompt, likeliest)
        return answer

    def proposals(self, question: str, history: Sequence[Turn] = ()) -> list[Proposal]:
        """A reader's candidate answers, for calibrating its confidence."""
        thread = self._follow(question, history)
        selected = self._select(thread, misses := Misses())
        stream, _ = Context(self._encoder, self.states, selected, misses).open()
        if not (selected and self.extractor and isinstance(stream, HybridStream)):
            return []
        if earlier := self._prompt(thread)[0]:
            stream.feed(earlier, last=0)
        return self.extractor.proposals(question, selected, stream, thread.subject)

    def composed(self, relevance: Sequence[float] | None) -> State:
        """The composed state of the named chunks, which by default are equally relevant."""
        relevance = [1.0] * len(self._chunk_ids) if relevance is None else relevance
        are_positive = all(0 < each < inf for each in relevance)
        if not (are_positive and 0 < len(relevance) == len(self._chunk_ids)):
            raise UsageError("give at least one chunk, and for each a positive relevance")
        by_id = dict(zip(self._chunk_ids, relevance, strict=True))
        named = self.selector.named(self._chunk_ids)
        selected = [each._replace(relevance=by_id[each.hit.chunk.id]) for each in named]
        return Context(self._encoder, self.states, selected, Misses(), on_host=True).state()

    def _draft(
        self,
        thread: Thread,
        selected: list[Selected],
        context: Context,
        opened: tuple[Stream, list[int]],
        show: Callable[[str], None],
        trace: bool,
    ) -> _Draft:
        """A reader points at its answer, and any other model generates it."""
        question, settings, order = thread.question, self.settings, self._best_first(selected)
        (stream, as_text), (earlier, asked) = opened, self._prompt(thread)
        prompt = earlier + asked
        if selected and self.extractor and isinstance(stream, HybridStream):
            if earlier:
                stream.feed(earlier, last=0)
            keeps_order = bool(self._chunk_ids)
            reply, order = self.extractor.reply(
                question, selected, stream, keeps_order, thread.subject
            )
            show(reply.text)
            if trace:  # pointing needs no logits
                [logits] = context.open()[0].feed(prompt)
                reply = reply._replace(first_logprobs=log_softmax(logits))
        elif selected or (settings.compose, settings.decode) == ("none", "free"):
            [logits] = stream.feed(as_text + prompt)
            room = positions_left(self._encoder.model.config, context.tokens + len(prompt))
            listed = [selected[at] for at in order]
            reply = self._generator.reply(question, listed, stream, logits, show, room)
        else:  # there is nothing to quote
            prompt, reply = [], Reply()
        return _Draft(reply, order, prompt)

    def _continuation(self, chunks: Sequence[Chunk], quote: Quote) -> Source | None:
        """Half of the steps, or of a script, must not pass for the whole."""
        chunk = chunks[quote.source]
        if quote.end < len(chunk.text):
            return None
        with self._store.transaction():
            following = self._store.chunks.after(chunk.id)
        if not following or following.heading != chunk.heading:
            return None
        is_cut = goes_on(chunk.text[quote.start :], following.text)
        return describe(Hit(following)) if is_cut else None

    def _best_first(self, selected: Sequence[Selected]) -> list[int]:
        """Retrieved chunks are composed with the most relevant last. Named ones stay as given."""
        return [*range(len(selected))][:: 1 if self._chunk_ids else -1]

    def _follow(self, question: str, history: Sequence[Turn]) -> Thread:
        if self._chunk_ids:
            return follow(question, history, None, 0)
        return self.selector.follow(question, history)

    def _prompt(self, thread: Thread) -> tuple[list[int], list[int]]:
        """The tokens of the turns that a reader takes before the question, and the question's."""
        prompts, question, earlier = self._encoder.prompts, thread.question, thread.earlier
        if self._encoder.model.reader:
            turns = [prompts.turn(turn.question, turn.answer) for turn in earlier]
            return [*chain(*turns)], prompts.question(question)
        if self.settings.decode == "free":  # a model that only quotes would answer the wrong one
            question = "\n".join([*(f"{it.question} {it.answer}" for it in earlier), question])
        return [], prompts.question(question)

    def _select(self, thread: Thread, misses: Misses) -> list[Selected]:
        if self._chunk_ids:
            return self.selector.named(self._chunk_ids)
        return self.selector.retrieve(thread, misses)

    def _describe(self, selected: Selected, misses: Misses) -> WeightedSource:
        fields = msgspec.structs.asdict(describe(selected.hit))
        fields["cached"] &= selected.hit.chunk.state_key not in misses.keys
        has_weights = self.settings.compose not in TEXT_METHODS or _weighs_text(self._encoder)
        return WeightedSource(**fields, weight=selected.relevance if has_weights else None)


def _likeliest(logprobs: Floats) -> list[tuple[int, float]]:
    ids = np.argsort(-logprobs, kind="stable")[:TRACED_TOKENS]
    return list(zip(ids.tolist(), logprobs[ids].tolist(), strict=True))


def _weighs_text(encoder: ChunkEncoder) -> bool:
    """A reader's attention takes the relevance of the chunks that it reads, too."""
    return bool(encoder.model.reader) and encoder.settings.compose in ("concat", "piconcat-r")


def _refuse_unused_flags(session: Session, chunks_are_named: bool) -> None:
    overrides, settings = session.overrides, session.encoder.settings
    method = settings.compose
    if chunks_are_named:
        retrieval = ("k", "retriever", "path", "exclude", "reranker", "candidates")
        overrides.forbid(*retrieval, because="with --chunk")
    if settings.weighting not in LEARNED and settings.reranker == NO_RERANKER:
        overrides.forbid("candidates", because="without --reranker or a learned --weighting")
    if not settings.temperature:
        overrides.forbid("seed", because="without --temperature")
    if method in TEXT_METHODS:
        given = (name for name in ("reread", "normalise") if overrides.flags.get(name))
        overrides.forbid(*given, because=f"to --compose {method}")
    if overrides.flags.get("weighting", "uniform") != "uniform":
        if chunks_are_named:
            raise UsageError("--chunk weighs its chunks alike: leave out --weighting")
        if not (method_named(method).weights or _weighs_text(session.encoder)):
            raise UsageError(f"--compose {method} has no weights: leave out --weighting")


class _Clock:
    def __init__(self) -> None:
        self._started = self._lap_started = time.perf_counter()

    def lap(self) -> float:
        started, self._lap_started = self._lap_started, time.perf_counter()
        return round(1000 * (self._lap_started - started), 3)

    def total(self) -> float:
        return round(1000 * (time.perf_counter() - self._started), 3)
