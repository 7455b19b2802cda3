"""How a reader finds its answer: it points at sentences, and then checks the likeliest.

Pointing needs only the question's attention to the cached chunks. A check reads one sentence after
the question, with every head, and tells whether it answers, and whether it says yes or no.
Checks take most of an answer's time, so they are made only when asked for.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from statecache.arrays import Floats, Tokens, log_softmax
from statecache.compose.pointer import FORMS, POINTING_TOKENS, region_logits, summary_logits
from statecache.corpus.chunker import Span
from statecache.decode.confidence import Evidence
from statecache.decode.misquoting import NEGATION
from statecache.decode.sentences import Sentences, lead_up, quotation, regions_of, sentences_of
from statecache.engine.hybrid import HybridStream
from statecache.engine.interface import Stream
from statecache.model.reader import Pointer
from statecache.model.tokenizer import Prompts
from statecache.retrieve.hybrid import Selected
from statecache.store.chunks import Chunk

MAX_CANDIDATES = 4
CANDIDATE_THRESHOLD = 3.0  # nats below the likeliest sentence
# A candidate is credited with this evidence until it is checked. More means more checks.
FAIR_CHECK = {"supported": 0.0, "polarity": 2.0}
PASSAGE_WORDS = 80
MIN_NEIGHBOUR_RATIO = 1e-3  # of a sentence's probability, for the next one to be quoted with it
STEM_CHARS, MIN_WORD_CHARS = 5, 4  # shorter words are mostly grammar

_IDENTIFIER = re.compile(r"(?<![\w-])(?:--\w[\w-]*|[^\W_]+_\w+)")
_PROPER_NOUN = re.compile(r"(?<=[\w,] )[A-Z]\w{2,}")


class Check(NamedTuple):
    says_yes: bool
    stream: Stream  # it has read the quotation
    logits: Floats  # of an answer's first token there


class Candidate(NamedTuple):
    selected: Selected
    sentence: Span
    statement: Span  # the same with its lead-in if it is an item, and its items if it leads in
    passage: Span  # with the sentences around it that belong to the answer
    lead_in: str  # of its list, if it is an item
    quotation: Tokens  # what its check reads
    evidence: Evidence
    check: Check | None = None


class PointerOutput(NamedTuple):
    form: str  # one of FORMS
    candidates: list[Candidate]
    probs: Floats  # (chunks,): the probability that each holds the answer
    stream: Stream  # it has read the question


def point(
    pointer: Pointer[Floats],
    prompts: Prompts,
    question: str,
    selected: Sequence[Selected],
    stream: HybridStream,
    subject: str = "",
) -> PointerOutput:
    """`stream` begins with the `selected` chunks, in this order, and is fed the question.

    A follow-up's `subject` is the earlier questions that it leans on.
    """
    pool = [sentences_of(each.hit.chunk, prompts) for each in selected]
    regions, owners = regions_of(pool, [each.relevance for each in selected], len(prompts.prefix))
    prompt = prompts.question(question)
    if earlier := prompt[:-POINTING_TOKENS]:
        stream.feed(earlier, last=0)
    attention = stream.feed_attending(prompt[-POINTING_TOKENS:], owners, len(regions.chunk))
    shares = np.full(attention.shape[1], 1 / attention.shape[1], np.float32)
    forms, no_answer, _ = summary_logits(pointer, stream.summary())
    logprobs = log_softmax(region_logits(pointer, attention, shares, regions, no_answer))

    found = np.flatnonzero(regions.can_answer)
    found = found[np.argsort(-logprobs[found], kind="stable")[:MAX_CANDIDATES]]
    asked = _stems(f"{subject} {question}")
    retrieved = " ".join(each.hit.chunk.full_text for each in selected)
    unknown = _share_missing(asked, retrieved)
    mentioned = " ".join([retrieved, *(each.hit.chunk.origin.path for each in selected)]).casefold()
    unknown_name = any(name not in mentioned for name in _names_in(question))
    candidates = []
    for region in found[logprobs[found] >= logprobs[found[0]] - CANDIDATE_THRESHOLD]:
        at = regions.chunk[region]
        chunk, sentences, spans = selected[at].hit.chunk, pool[at], pool[at].spans
        own = np.flatnonzero(regions.can_answer & (regions.chunk == at))
        number, probs = region - own[0], np.exp(logprobs[own])
        first, last = _passage(chunk.text, sentences, probs, number)
        passage = spans[first][0], spans[last][1]
        evidence = Evidence(
            sentence=float(logprobs[region]),
            passage=float(np.logaddexp.reduce(logprobs[own[first : last + 1]])),
            no_answer=float(logprobs[0] - np.logaddexp.reduce(logprobs[1:])),
            relevance=float(regions.log_relevance[region]),
            unmatched=_share_missing(asked, f"{chunk.heading or ''} {chunk.text[slice(*passage)]}"),
            unknown=unknown,
            form=float(log_softmax(forms).max()),
            unknown_name=float(unknown_name),
            **FAIR_CHECK,
        )
        first, last = _statement(chunk.text, sentences, number)
        places = spans[number], (spans[first][0], spans[last][1]), passage
        lead_in = _lead_in(chunk, sentences, number)
        tokens = quotation(chunk, sentences, number, prompts)
        candidates.append(Candidate(selected[at], *places, lead_in, tokens, evidence))
    by_chunk = np.bincount(regions.chunk[1:], np.exp(logprobs[1:])).astype(np.float32)
    return PointerOutput(FORMS[forms.argmax()], candidates, by_chunk, stream)


def checked(
    pointer: Pointer[Floats], prompts: Prompts, candidate: Candidate, asked: Stream
) -> Candidate:
    """`asked` has read the question, and is left as it was."""
    stream = asked.fork()
    [logits] = stream.feed(candidate.quotation)
    yes, no = (float(logits[prompts.answer(word)[0]]) for word in ("Yes", "No"))
    supported = float(summary_logits(pointer, stream.summary()).supported)
    evidence = candidate.evidence._replace(supported=supported, polarity=abs(yes - no))
    return candidate._replace(evidence=evidence, check=Check(yes > no, stream, logits))


def _lead_in(chunk: Chunk, sentences: Sentences, number: int) -> str:
    """A list that has none is led in to by its heading, unless that is a question."""
    (heading, lead_in), listed = lead_up(chunk, sentences, number), sentences.list_around(number)
    if listed and not listed.is_led:
        return "" if heading.endswith("?") else heading
    return "" if lead_in.startswith("|") else lead_in


def _statement(text: str, sentences: Sentences, number: int) -> tuple[int, int]:
    """Its first and last sentence. An item needs its lead-in, if near or possibly negating."""
    spans, listed = sentences.spans, sentences.list_around(number)
    if listed and listed.is_led:
        if number == listed.first:
            return number, listed.last
        is_near = _words(text, spans, listed.first, number) <= PASSAGE_WORDS
        if is_near or NEGATION.search(text[slice(*spans[listed.first])]):
            return listed.first, number
    return number, number


def _passage(text: str, sentences: Sentences, probs: Floats, number: int) -> tuple[int, int]:
    """Its first and last sentence. It grows towards the likelier side, while it fits."""
    spans, first, last = sentences.spans, _statement(text, sentences, number)[0], number
    while extensions := [
        (a, b)
        for a, b in [(first, last + 1), (first - 1, last)]
        if a >= 0 and b < len(spans) and _words(text, spans, a, b) <= PASSAGE_WORDS
        if probs[a if a < first else b] >= MIN_NEIGHBOUR_RATIO * probs[number]
    ]:
        first, last = max(extensions, key=lambda bounds: probs[bounds[0] : bounds[1] + 1].sum())
    if (listed := sentences.list_around(last)) and listed.first >= first:
        last = listed.last  # a list that starts in the passage is quoted to its end
    return first, last


def _words(text: str, spans: Sequence[Span], first: int, last: int) -> int:
    return len(text[spans[first][0] : spans[last][1]].split())


def _names_in(question: str) -> list[str]:
    """Proper nouns, flags and identifiers, case-folded and without a plural's s."""
    names = _IDENTIFIER.findall(question)
    if re.search(r"\b[a-z]{2}", question):  # or it is in title case, or all in capitals
        names += _PROPER_NOUN.findall(question)
    return [name.casefold().removesuffix("s") for name in names]


def _stems(text: str) -> set[str]:
    words = re.findall(r"[^\W_]+", text.casefold())
    return {word[:STEM_CHARS] for word in words if len(word) >= MIN_WORD_CHARS}


def _share_missing(asked: set[str], text: str) -> float:
    return len(asked - _stems(text)) / (len(asked) + 1)
