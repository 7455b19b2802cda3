"""Generating an answer, freely or constrained to a span, as the settings ask."""

import math
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from statecache.answer import Quote
from statecache.arrays import Floats, Tokens, log_softmax
from statecache.corpus.chunker import sentence_spans
from statecache.decode.beam import LOOKAHEAD, Beam, consensus
from statecache.decode.confidence import calibrated
from statecache.decode.generate import Decoder, FreeDecoder, Place, generate, sampler
from statecache.decode.misquoting import loses_negation
from statecache.decode.span import Quotable, SpanDecoder, echo_penalties, penalised
from statecache.decode.unmixing import UnmixedStream, Unmixer, token_masses
from statecache.engine.interface import Stream
from statecache.errors import ModelError
from statecache.model.folder import Model
from statecache.retrieve.hybrid import Selected
from statecache.settings import TEXT_METHODS, Settings

MIN_STRENGTH = 0.02  # of the best chunk's relevance
NOT_FINITE = "the model's output is not finite: try --precision fp32"

Show = Callable[[str], None]


class Reply(NamedTuple):
    text: str = ""
    confidence: float | None = None
    quote: Quote | None = None
    tokens: Tokens = ()
    first_logprobs: Floats = np.empty(0, np.float32)
    checked_tokens: int = 0


class Decoded(NamedTuple):
    text: str
    places: Sequence[Place]
    tokens: Tokens
    logprob: float  # before calibration


class AnswerGenerator:
    def __init__(self, model: Model, settings: Settings) -> None:
        self._model, self._settings = model, settings

    def reply(
        self,
        question: str,
        listed: Sequence[Selected],
        stream: Stream,
        logits: Floats,
        show: Show,
        room: int,
    ) -> Reply:
        """`logits` are the first token's. `show` is given the answer each time it grows.

        The stream has `room` for so many more tokens.
        """
        settings, logprobs = self._settings, log_softmax(logits)
        limit = max(1, min(settings.max_tokens, room - LOOKAHEAD))
        if not np.isfinite(logprobs).any():
            raise ModelError(NOT_FINITE)

        # A chunk with so little weight has hardly reached the state, so it is not quoted.
        known = zip(listed, self._strengths(listed), strict=True)
        texts = [each.hit.chunk.text if share >= MIN_STRENGTH else "" for each, share in known]
        if settings.decode == "span":
            decoded = self.quotation(question, listed, texts, stream, logits, limit, show)
        else:
            decoder = FreeDecoder(self._model.tokenizer, settings.stop)
            decoded = self._token_by_token(decoder, stream, logprobs, limit, show)

        text, places, tokens, logprob = decoded
        confidence = calibrated(logprob, settings.confidence_slope, settings.confidence_bias)
        if confidence < settings.min_confidence:
            return Reply("", confidence, None, tokens, logprobs)
        if place := quote(places or find_places(text, texts), texts, question):
            if settings.min_confidence and settings.decode == "span":
                place = _with_its_negation(question, texts[place.source], place)
            text = texts[place.source][place.start : place.end]
        return Reply(text, confidence, place, tokens, logprobs)

    def quotation(
        self,
        question: str,
        listed: Sequence[Selected],
        texts: Sequence[str],
        stream: Stream,
        logits: Floats,
        limit: int,
        show: Show = lambda text: None,
    ) -> Decoded:
        """Continue the stream with a span of `texts`, of which each chunk has one."""
        settings, tokenizer = self._settings, self._model.tokenizer
        quotable = Quotable(tokenizer, settings.stop, texts)
        priors = self._priors(listed)
        penalties = echo_penalties(tokenizer, question, settings.echo_penalty)
        if settings.unmix:
            masses = token_masses(quotable.tokens, self._strengths(listed))
            masses |= dict.fromkeys(quotable.end_tokens, 1.0)
            unmix = Unmixer(self._model.weights.head, masses, settings.unmix)
            stream, logits = UnmixedStream(stream, unmix), unmix(logits)
        logits = logits + quotable.token_priors(priors, len(logits))
        if settings.beam == 1 or settings.temperature:
            decoder = SpanDecoder(quotable, penalties)
            # Training never looks at the unmixed score of a token that cannot come next.
            allowed = decoder.allowed if settings.unmix else None
            return self._token_by_token(decoder, stream, log_softmax(logits), limit, show, allowed)

        logprobs = log_softmax(penalised(logits, penalties))
        found = Beam(quotable, priors, limit).search(stream, logprobs, settings.beam)
        if not found:
            return Decoded("", [], [], -math.inf)
        best, overlap = consensus(found, quotable)
        show(text := quotable.text_at(best.places[0]))
        return Decoded(text, best.places, best.tokens, math.log(overlap) if overlap else -math.inf)

    def _strengths(self, listed: Sequence[Selected]) -> list[float]:
        """Each chunk's relevance relative to the best one's; 1 for a chunk that is read as text."""
        read = len(listed) if self._settings.compose in TEXT_METHODS else self._settings.reread
        return [1.0] * len(listed[:read]) + _relative_to_best(listed[read:])

    def _priors(self, listed: Sequence[Selected]) -> list[float]:
        """Added to the log-odds of quoting each chunk. The baselines know no relevance."""
        power = 0 if self._settings.compose in TEXT_METHODS else self._settings.chunk_prior
        return [power * math.log(share) for share in _relative_to_best(listed)]

    def _token_by_token(
        self,
        decoder: Decoder,
        stream: Stream,
        logprobs: Floats,
        limit: int,
        show: Show,
        allowed: Callable[[], list[int]] | None = None,
    ) -> Decoded:
        sample = sampler(self._settings.temperature, self._settings.seed)
        tokens, logprob = generate(
            stream, logprobs, decoder, limit, show, sample=sample, allowed=allowed
        )
        return Decoded(decoder.answer(), decoder.places(), tokens, logprob)


def _relative_to_best(listed: Sequence[Selected]) -> list[float]:
    best = max((each.relevance for each in listed), default=1)
    return [each.relevance / best for each in listed]


def find_places(answer: str, texts: Sequence[str]) -> list[Place]:
    """Where a freely generated answer happens to stand, as whole words."""
    pattern = re.compile(rf"(?<!\w){re.escape(answer)}(?!\w)")
    found = ((at, match) for at, text in enumerate(texts) for match in pattern.finditer(text))
    return [Place(at, *match.span()) for at, match in found] if answer else []


def quote(places: Sequence[Place], texts: Sequence[str], question: str) -> Quote | None:
    """The place whose sentence shares most words with the question; the better source on a tie."""
    asked = _words(question)
    sentences_of = cache(lambda text: sentence_spans(texts[text]))

    def in_sentence(place: Place) -> Quote:
        around = [s for s in sentences_of(place.text) if s[0] < place.end and s[1] > place.start]
        return Quote(*place, around[0][0], around[-1][1])

    def shared_words(candidate: Quote) -> int:
        sentence = texts[candidate.source][candidate.sentence_start : candidate.sentence_end]
        return len(asked & _words(sentence))

    return max(map(in_sentence, places), key=shared_words, default=None)


def _with_its_negation(question: str, text: str, place: Quote) -> Quote:
    """The whole sentence, if the span alone would say the opposite."""
    first, last = place.sentence_start, place.sentence_end
    if loses_negation(question, "", text, (first, last), (place.start, place.end)):
        return Quote(place.source, first, last, first, last)
    return place


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))
