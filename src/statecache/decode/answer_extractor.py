"""A reader's answer: a short span, yes or no with its sentence, or a passage. All are quoted."""

import math
import re
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from statecache.answer import Quote
from statecache.decode.answer_generator import NOT_FINITE, AnswerGenerator, Reply
from statecache.decode.confidence import DEFAULT_WEIGHTS, Evidence, sigmoid
from statecache.decode.generate import sampler
from statecache.decode.misquoting import contradicts, loses_negation, whole_command
from statecache.decode.pointing import FAIR_CHECK, Candidate, PointerOutput, checked, point
from statecache.engine.hybrid import HybridStream
from statecache.errors import ModelError
from statecache.model.reader import ReaderParameters
from statecache.model.tokenizer import Prompts
from statecache.retrieve.hybrid import Selected
from statecache.settings import Settings

SPAN_TOKENS = 20
MIN_SPAN_LOGPROB = -10.0
# A short span needs this multiple of `min_confidence`; otherwise its passage is the answer.
SPAN_CONFIDENCE_FACTOR = 1.2


class Proposal(NamedTuple):
    form: str
    text: str
    candidate: Candidate
    place: tuple[int, int]  # of what is quoted, in the chunk
    evidence: Evidence


def can_point(settings: Settings) -> bool:
    """Pointing attends to the keys of each chunk, which `none` and `mean-kv` do not keep."""
    return settings.decode == "span" and settings.compose not in ("none", "mean-kv")


class AnswerExtractor:
    def __init__(
        self,
        reader: ReaderParameters,
        prompts: Prompts,
        settings: Settings,
        generator: AnswerGenerator,
    ) -> None:
        self._reader, self._prompts, self._settings = reader, prompts, settings
        self._generator = generator

    def reply(
        self,
        question: str,
        selected: Sequence[Selected],
        stream: HybridStream,
        keeps_order: bool,
        subject: str = "",
    ) -> tuple[Reply, list[int]]:
        """Also returns the order of the sources: those likeliest to hold the answer first.

        `stream` begins with the `selected` chunks.
        """
        pointed = self._point(question, selected, stream, subject)
        if pointed.form == "span":
            span = self._sure_span(question, self._best("span", pointed))
            best = span or self._propose("passage", question, self._best("passage", pointed))
        else:
            best = self._propose(pointed.form, question, self._best(pointed.form, pointed))

        order, quoted = [*range(len(selected))], selected.index(best.candidate.selected)
        if not keeps_order:
            order.sort(key=lambda at: (at != quoted, -pointed.probs[at]))
        confidence = self._confidence(best.form, best.evidence)
        reread = sum(len(each.quotation) for each in pointed.candidates if each.check)
        if confidence < self._settings.min_confidence:
            return Reply("", confidence, checked_tokens=reread), order
        (start, end), (first, last) = best.place, best.candidate.sentence
        text, tokens = self._within_max_tokens(best.text)
        if (cut := len(best.text) - len(text)) < end - start:  # or only a yes or a no is left
            end -= cut
        quote = Quote(order.index(quoted), start, end, min(first, start), max(last, end))
        return Reply(text, confidence, quote, tokens, checked_tokens=reread), order

    def proposals(
        self, question: str, selected: Sequence[Selected], stream: HybridStream, subject: str = ""
    ) -> list[Proposal]:
        """All that `reply` chooses among, with every candidate checked."""
        pointed = self._point(question, selected, stream, subject)
        forms = ("span", "passage") if pointed.form == "span" else (pointed.form,)
        candidates = [self._checked(each, pointed) for each in pointed.candidates]
        return [self._propose(form, question, each) for form in forms for each in candidates]

    def _point(
        self, question: str, selected: Sequence[Selected], stream: HybridStream, subject: str
    ) -> PointerOutput:
        pointed = point(self._reader.pointer, self._prompts, question, selected, stream, subject)
        if not pointed.candidates:
            raise ModelError(NOT_FINITE)
        return pointed

    def _checked(self, candidate: Candidate, pointed: PointerOutput) -> Candidate:
        return checked(self._reader.pointer, self._prompts, candidate, pointed.stream)

    def _best(self, form: str, pointed: PointerOutput) -> Candidate:
        """Best-first search: it checks the leader, in `pointed`, until a checked one leads."""
        settings, weights = self._settings, self._reader.description.confidence.get(form)
        candidates = pointed.candidates
        # A span and a yes or no come from the check. A passage needs it only for its confidence.
        needs_check = form != "passage" or any(map((weights or DEFAULT_WEIGHTS).get, FAIR_CHECK))
        priors = settings.chunk_prior * np.array([each.evidence.relevance for each in candidates])
        if sample := sampler(settings.temperature, settings.seed):
            priors = sample(priors)
        while True:
            at = int(np.argmax(priors + [each.evidence.log_odds(weights) for each in candidates]))
            if candidates[at].check or not needs_check:
                return candidates[at]
            candidates[at] = self._checked(candidates[at], pointed)

    def _sure_span(self, question: str, candidate: Candidate) -> Proposal | None:
        """It decodes nothing if not even the best conceivable span would be sure enough."""
        least = SPAN_CONFIDENCE_FACTOR * self._settings.min_confidence
        extremes = product((MIN_SPAN_LOGPROB, 0.0), (0.0, 1.0))
        conceivable = (candidate.evidence._replace(span=span, echo=echo) for span, echo in extremes)
        if all(self._confidence("span", evidence) < least for evidence in conceivable):
            return None
        found = self._propose("span", question, candidate)
        if not found.text or self._confidence("span", found.evidence) < least:
            return None
        text, lead_in = candidate.selected.hit.chunk.text, candidate.lead_in
        misleads = least and loses_negation(
            question, lead_in, text, candidate.sentence, found.place
        )
        return None if misleads else found

    def _confidence(self, form: str, evidence: Evidence) -> float:
        odds = evidence.log_odds(self._reader.description.confidence.get(form))
        return sigmoid(self._settings.confidence_slope * odds + self._settings.confidence_bias)

    def _propose(self, form: str, question: str, candidate: Candidate) -> Proposal:
        text, evidence, lead = candidate.selected.hit.chunk.text, candidate.evidence, ""
        if form == "span":
            (start, end), logprob = self._span(question, candidate)
            is_echo = all(
                word in question.casefold() for word in text[start:end].casefold().split()
            )
            evidence = evidence._replace(span=max(logprob, MIN_SPAN_LOGPROB), echo=float(is_echo))
            start, end = whole_command(question, text, (start, end))
        elif form == "yes-no":
            (start, end), lead = candidate.statement, _verdict(question, candidate)
        else:
            start, end = candidate.passage
            if self._prompts.tokenizer.count(text[start:end]) > self._settings.max_tokens:
                start = candidate.statement[0]  # or what is cut off may be the answer
        return Proposal(form, lead + text[start:end], candidate, (start, end), evidence)

    def _within_max_tokens(self, text: str) -> tuple[str, list[int]]:
        limit = self._settings.max_tokens
        tokens, spans = self._prompts.tokenizer.encode_with_spans(f" {text}")
        return text[: max(1, spans[:limit][-1][1] - 1)].rstrip(), tokens[:limit]

    def _span(self, question: str, candidate: Candidate) -> tuple[tuple[int, int], float]:
        assert candidate.check
        text, (start, end) = candidate.selected.hit.chunk.text, candidate.sentence
        start -= text[:start].endswith(" ")  # which belongs to the first word's token
        # On one line, as the check read it: a span must not stop where the file wraps.
        kept = [start + it.start() for it in re.finditer(r"\S|\s+", text[start:end])]
        line = re.sub(r"\s+", " ", text[start:end])
        limit = min(SPAN_TOKENS, self._settings.max_tokens)
        stream, logits = candidate.check.stream.fork(), candidate.check.logits
        found = self._generator.quotation(
            question, [candidate.selected], [line], stream, logits, limit
        )
        if not found.places or len(found.tokens) == SPAN_TOKENS:  # none, or a truncated one
            return (end, end), -math.inf
        return (kept[found.places[0].start], kept[found.places[0].end - 1] + 1), found.logprob


def _verdict(question: str, candidate: Candidate) -> str:
    """What stands before the statement. Nothing, if that is better left to speak for itself."""
    assert candidate.check
    text, says_yes = candidate.selected.hit.chunk.text, candidate.check.says_yes
    sentence, statement = text[slice(*candidate.sentence)], text[slice(*candidate.statement)]
    word = "Yes" if says_yes else "No"
    is_said = statement.startswith((f"{word}.", f"{word},"))
    if is_said or contradicts(says_yes, question, candidate.lead_in, sentence):
        return ""
    return f"{word}.\n" if statement.startswith("|") else f"{word}. "
