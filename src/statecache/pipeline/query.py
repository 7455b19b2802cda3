"""`query`: retrieve chunks, compose their states, and read only the question."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from statecache.compose import relevance as weighting
from statecache.engine.interface import Stream
from statecache.errors import InputError, ModelError, UsageError
from statecache.model.state import Floats, zero_state
from statecache.pipeline.answer import Answer, Timing, TokenCounts, Trace, WeighedSource
from statecache.pipeline.context import TEXT_METHODS, Context
from statecache.pipeline.generate import (
    Decoder,
    FreeDecoder,
    SpanDecoder,
    echo_penalties,
    generate,
    log_softmax,
)
from statecache.pipeline.quote import Quote, find_places, quote
from statecache.pipeline.search import Searcher, check_question, describe
from statecache.pipeline.setup import Setup
from statecache.progress import Reporter
from statecache.retrieve.hybrid import Hit
from statecache.store.shards import PREFIX_KEY, Stored

TRACED_TOKENS = 20
LEAST_PRESENCE = 0.02  # of the best chunk's relevance


class _Reply(NamedTuple):
    text: str = ""
    confidence: float | None = None
    quote: Quote | None = None
    tokens: int = 0
    first_logprobs: Floats = np.empty(0, np.float32)

    def likeliest(self) -> list[tuple[int, float]]:
        ids = np.argsort(-self.first_logprobs, kind="stable")[:TRACED_TOKENS]
        return list(zip(ids.tolist(), self.first_logprobs[ids].tolist(), strict=True))


class Answerer:
    """Loads once, then answers any number of questions, none of which affects another."""

    def __init__(self, setup: Setup, reporter: Reporter, chunk_ids: Sequence[str] = ()) -> None:
        """With `chunk_ids`, every question is answered from those, in that order."""
        clock = _Clock()
        self._store, self._reporter, self._chunk_ids = setup.store, reporter, chunk_ids
        self._reader = setup.reader
        self.settings = settings = self._reader.settings
        _refuse_idle_flags(setup, bool(chunk_ids))
        self._searcher = None if chunk_ids else Searcher(setup, settings, reporter)
        self._reader.engine.stream(zero_state(self._reader.model.config)).feed([0])  # pages it in
        self._startup_ms = clock.total()

    def answer(
        self, question: str, *, trace: bool = False, on_text: Callable[[str], None] | None = None
    ) -> Answer:
        """`on_text` is given the answer so far, each time it grows."""
        check_question(question)
        clock, timing, prompts = _Clock(), Timing(self._startup_ms), self._reader.prompts

        hits, stored = self._retrieve(question)
        relevance = self._weigh(hits)
        timing.retrieve = clock.lap()

        order = slice(None, None, 1 if self._chunk_ids else -1)  # the most relevant goes last
        context = Context(self._reader, [hit.chunk for hit in hits[order]], stored, self._reporter)
        timing.load = clock.lap()

        start, as_text = context.compose(relevance[order])
        stream = self._reader.engine.stream(start)
        timing.compose = clock.lap()

        def show(text: str) -> None:
            timing.first_token = timing.first_token or clock.total()
            if on_text:
                on_text(text)

        has_grounds = hits or (self.settings.compose, self.settings.decode) == ("none", "free")
        prompt = prompts.question(question) if has_grounds else []
        quotable = hits[: self._count_present(relevance)]
        reply = (
            self._reply(question, quotable, stream, as_text + prompt, show) if prompt else _Reply()
        )
        sources = self._describe(hits, relevance, context.missed_keys)
        timing.total = clock.total()
        return Answer(
            question=question,
            answer=reply.text,
            confidence=reply.confidence,
            quote=reply.quote,
            compose=self.settings.compose,
            backend=self._reader.engine.backend,
            sources=sources,
            tokens=TokenCounts(
                context.reused_tokens, context.read_tokens + len(prompt), reply.tokens
            ),
            timing_ms=timing,
            trace=Trace(prompts.prefix, context.chunk_tokens, prompt, reply.likeliest())
            if trace
            else None,
        )

    def _retrieve(self, question: str) -> tuple[list[Hit], dict[str, Stored]]:
        vector = self._searcher.embed(question) if self._searcher else None
        with self._store.transaction():
            if self._searcher:
                hits = self._searcher.hits(question, vector)
            else:
                hits = [self._named(chunk_id) for chunk_id in self._chunk_ids]
            composes = self.settings.compose not in TEXT_METHODS
            keys = {PREFIX_KEY, *(hit.chunk.state_key for hit in hits if composes)}
            return hits, self._store.shards.map(keys)

    def _named(self, chunk_id: str) -> Hit:
        chunk = self._store.chunks.by_id(chunk_id) if chunk_id.isascii() else None
        if chunk is None:
            raise InputError(f"the store has no chunk {chunk_id}: `statecache search` shows ids")
        return Hit(chunk)

    def _weigh(self, hits: Sequence[Hit]) -> Floats:
        scores = [hit.score for hit in hits if hit.score is not None]
        if scores and self.settings.weighting == "retriever" and self.settings.compose != "max":
            return weighting.from_scores(scores, self.settings.gamma)
        return weighting.uniform(len(hits))

    def _count_present(self, relevance: Floats) -> int:
        """How many of the best chunks the model knows of. Quoting another would be a guess."""
        if self.settings.compose in TEXT_METHODS or self.settings.reread:
            return len(relevance)
        return int((relevance >= LEAST_PRESENCE * relevance.max(initial=0)).sum())

    def _reply(
        self,
        question: str,
        hits: Sequence[Hit],
        stream: Stream,
        tokens: list[int],
        show: Callable[[str], None],
    ) -> _Reply:
        logprobs = log_softmax(stream.feed(tokens)[0])
        if not np.isfinite(logprobs).any():
            raise ModelError("the model's output is not finite: try --precision fp32")

        settings, tokenizer = self.settings, self._reader.model.tokenizer
        texts = [hit.chunk.text for hit in hits]
        decoder: Decoder = FreeDecoder(tokenizer, settings.stop)
        if settings.decode == "span":
            penalties = echo_penalties(tokenizer, question, settings.echo_penalty)
            decoder = SpanDecoder(tokenizer, settings.stop, texts, penalties)
        count, confidence = generate(stream, logprobs, decoder, settings.max_tokens, show)
        text = decoder.answer()
        if place := quote(decoder.places() or find_places(text, texts), texts, question):
            text = texts[place.source][place.start : place.end]
        return _Reply(text, confidence, place, count, logprobs)

    def _describe(
        self, hits: Sequence[Hit], relevance: Floats, missed_keys: set[str]
    ) -> list[WeighedSource]:
        weighed = self.settings.compose not in TEXT_METHODS
        sources = []
        for hit, weight in zip(hits, relevance.tolist(), strict=True):
            fields = msgspec.structs.asdict(describe(hit))
            fields["cached"] &= hit.chunk.state_key not in missed_keys
            sources.append(WeighedSource(**fields, weight=weight if weighed else None))
        return sources


def _refuse_idle_flags(setup: Setup, chunks_are_named: bool) -> None:
    choices, method = setup.choices, setup.reader.settings.compose
    if chunks_are_named:
        choices.forbid("k", "retriever", "path", because="with --chunk")
    if choices.flags.get("reread") and method in TEXT_METHODS:
        raise UsageError(f"--reread does not apply to --compose {method}: leave it out")
    if choices.flags.get("weighting", "uniform") != "uniform":
        if chunks_are_named:
            raise UsageError("--chunk weighs its chunks alike: leave out --weighting")
        if method in (*TEXT_METHODS, "max"):
            raise UsageError(f"--compose {method} has no weights: leave out --weighting")


class _Clock:
    def __init__(self) -> None:
        self._started = self._lap_started = time.perf_counter()

    def lap(self) -> float:
        started, self._lap_started = self._lap_started, time.perf_counter()
        return round(1000 * (self._lap_started - started), 3)

    def total(self) -> float:
        return round(1000 * (time.perf_counter() - self._started), 3)
