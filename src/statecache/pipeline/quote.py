"""Placing an answer in the sentence that it came from."""

import re
from collections.abc import Sequence
from functools import cache

from statecache.corpus.chunker import sentence_spans
from statecache.pipeline.answer import Quote
from statecache.pipeline.generate import Place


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


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))
