"""`query`: retrieve chunks, compose their states, and read only the question."""

import time
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from statecache.compose import relevance as weighting
from statecache.errors import InputError, ModelError, UsageError
from statecache.model.state import Floats, State, zero_state
from statecache.pipeline.answer import Answer, Timing, TokenCounts, Trace, WeighedSource
from statecache.pipeline.context import TEXT_METHODS, Context
from statecache.pipeline.generate import Decoder, FreeDecoder, SpanDecoder, generate, log_softmax
from statecache.pipeline.quote import find_places, quote
from statecache.pipeline.search import Searcher, check_question, describe
from statecache.pipeline.setup import Setup
from statecache.progress import Reporter
from statecache.retrieve.hybrid import Hit
from statecache.store.shards import PREFIX_KEY, Stored

TRACED_TOKENS = 20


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
        clock, timing = _Clock(), Timing(self._startup_ms)
        settings, prompts, engine = self.settings, self._reader.prompts, self._reader.engine

        hits, stored = self._retrieve(question)
        relevance = self._weigh(hits)
        timing.retrieve = clock.lap()

        order = slice(None, None, 1 if self._chunk_ids else -1)  # the most relevant goes last
        used = [] if settings.compose == "none" else hits[order]
        chunks = [prompts.chunk(hit.chunk.text) for hit in used]
        context = Context(self._reader, stored, self._reporter)
        start, as_text = self._start(context, used, chunks, relevance[order], clock, timing)

        prompt, texts = prompts.question(question), [hit.chunk.text for hit in hits]
        answer = Answer(
            question=question,
            answer="",
            confidence=None,
            quote=None,
            compose=settings.compose,
            backend=engine.backend,
            sources=[],
            tokens=TokenCounts(context.reused_tokens, context.read_tokens),
            timing_ms=timing,
            trace=Trace(prompts.prefix, chunks, prompt, []) if trace else None,
        )
        if hits or (settings.compose, settings.decode) == ("none", "free"):
            stream = engine.stream(start)
            logprobs = log_softmax(stream.feed(as_text + prompt)[0])
            if not np.isfinite(logprobs).any():
                raise ModelError("the model's output is not finite: try --precision fp32")
            decoder = self._decoder(texts)

            def on_token() -> None:
                timing.first_token = timing.first_token or clock.total()
                if on_text:
                    on_text(decoder.answer())

            generated = generate(stream, logprobs, decoder, settings.max_tokens, on_token)
            timing.first_token = timing.first_token or clock.total()
            answer.answer, answer.confidence = decoder.answer(), generated.confidence
            places = decoder.places() or find_places(answer.answer, texts)
            if place := quote(places, texts, question):
                answer.answer, answer.quote = texts[place.source][place.start : place.end], place
            answer.tokens.read += len(as_text) + len(prompt)
            answer.tokens.generated = generated.tokens
            if answer.trace:
                likeliest = np.argsort(-logprobs, kind="stable")[:TRACED_TOKENS].tolist()
                answer.trace.first_logprobs = [(id, float(logprobs[id])) for id in likeliest]

        answer.sources = self._describe(hits, relevance, context.missed_keys)
        timing.total = clock.total()
        return answer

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

    def _start(
        self,
        context: Context,
        hits: Sequence[Hit],
        chunks: list[list[int]],
        relevance: Floats,
        clock: "_Clock",
        timing: Timing,
    ) -> tuple[State, list[int]]:
        """The state to start from, and the tokens to read before the question."""
        method = self.settings.compose
        reread = len(chunks) if method in TEXT_METHODS else min(len(chunks), self.settings.reread)
        composed = len(chunks) - reread
        prefix = context.prefix()
        keys = [hit.chunk.state_key for hit in hits[:composed]]
        states = context.load(keys, chunks[:composed], prefix)
        timing.load = clock.lap()
        if method == "piconcat-r" and chunks:
            start, as_text = context.mean_over_rotations(chunks, prefix), []
        else:
            start = context.compose(method, states, relevance[:composed], prefix)
            as_text = [token for chunk in chunks[composed:] for token in chunk]
        timing.compose = clock.lap()
        return start, as_text

    def _decoder(self, texts: Sequence[str]) -> Decoder:
        tokenizer, stop = self._reader.model.tokenizer, self.settings.stop
        if self.settings.decode == "span":
            return SpanDecoder(tokenizer, stop, texts)
        return FreeDecoder(tokenizer, stop)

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
