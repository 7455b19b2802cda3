"""Synthetic questions from plain prose: hide a span, and ask for it with the words around it.

They are not grammatical and need not be. They teach the one thing that labelled questions are too
few to teach: finding a place in a state from a loose, reordered description of it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from random import Random
from typing import NamedTuple

from statecache.corpus.chunker import Span
from statecache.train.data.sources import Labelled

GRAMMATICAL_SHARE = 0.4
STRAY_SHARE = 0.2

_AUXILIARIES = "is are was were did does do has have had can could will would may might must should"
_PREPOSITIONS = (
    "of in on at to for from by with as into about between over under through during after before "
    "against among within without near since until upon across like including called"
)
_FUNCTION_WORDS = frozenset(
    f"""{_AUXILIARIES} {_PREPOSITIONS} a an the this that these those it its he his him she her they
    their them we our you your i my and or but nor not no so if than then there here when where
    while which who whom whose what why how be been being also however although though because such
    both each all any some many most more other only often very still now thus later""".split()
)
# Grouped by first letter, which makes every pattern below several times faster.
_BY_INITIAL = "|".join(
    f"[{initial}{initial.upper()}](?:{'|'.join(word[1:] for word in words)})"
    for initial, words in groupby(sorted(_FUNCTION_WORDS), key=lambda word: word[0])
)
_NOT_FUNCTION = rf"(?!(?:{_BY_INITIAL})\b)"
_MONTH = "(?:January|February|March|April|May|June|July|August|September|October|November|December)"
_NAME_WORD = rf"(?=[A-Z]){_NOT_FUNCTION}(?:[A-Z]\.)*[A-Z][\w-]*"
_NOUNS = rf"{_NOT_FUNCTION}\w[\w-]+(?: {_NOT_FUNCTION}(?!\w+(?:ed|ly)\b)\w[\w-]+){{0,3}}"
_NUMBER_WORDS = "two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|twenty|hundreds"


class _Kind(NamedTuple):
    weight: float
    pattern: str  # its one group is the answer
    openers: str


_KINDS = {
    "date": _Kind(
        1.0,
        rf"\b((?:\d\d? )?{_MONTH}(?: \d\d?\b)?(?:,? \d{{4}})?|\d+ (?:BCE?|AD|CE)"
        r"|(?:early |late |mid-)?(?:\d\d?th centur(?:y|ies)|\d{4}s))\b",
        "When|When did|When was|On what date|What time period",
    ),
    "year": _Kind(
        1.0,
        r"(?<![\d,.$])\b(1\d{3}|20[0-3]\d)\b",
        "When|When did|When was|In what year|What year did|In which year was",
    ),
    "amount": _Kind(
        1.5,
        r"([$£€]\d[\d,.]*\b(?: [mb]illion)?|\b\d[\d,.]*(?:%| percent\b))",
        "How much|How much did|What percentage of|What was the",
    ),
    "length": _Kind(
        1.5,
        rf"\b((?:\d[\d,.]*|{_NUMBER_WORDS}) "
        r"(?:(?:second|minute|hour|day|week|month|year|mile|metre|meter|pound|ton)s|feet|km|kg))\b",
        "How long|How long did|How long is|How far|How much|How often|How many",
    ),
    "count": _Kind(
        1.0,
        rf"(?<![\d,.$])\b(?!\d{{4}}\b)((?:\d[\d,.]*|{_NUMBER_WORDS})(?: [mb]illion)?) (?=[a-z])",
        "How many",
    ),
    "place": _Kind(
        0.6,
        rf"\b(?:in|at|near) (?:the )?(?!{_MONTH})({_NAME_WORD}(?:,? {_NAME_WORD}){{0,2}})",
        "Where|Where did|Where is|Where was|In what",
    ),
    "name": _Kind(
        1.0,
        rf"\b(?!{_MONTH})({_NAME_WORD}(?: (?:of (?:the )?|de |von |van )?{_NAME_WORD}){{0,4}})",
        "Who|Who|Who was|Who did|What|Which|What is|What was the name of",
    ),
    "quotation": _Kind(
        2.0, r'(?<!\w)["“](\w[^"“”]{1,50}?)[,.]?["”]', "What|What is the term for|What was called"
    ),
    "reason": _Kind(
        2.0,
        r"\b(?:because of|because|due to|in order to|so that) (\w[^,.;:()]{3,70})(?=[,.;])",
        "Why|Why did|Why is|Why was|What caused",
    ),
    "manner": _Kind(
        2.0, r"\b(by \w+ing [^,.;:()]{3,60})(?=[,.;])", "How|How did|How is|How can|How do"
    ),
    "predicate": _Kind(
        0.4, r"\b(?:is|are|was|were|to|that) (\w[^,.;:()]{8,50})(?=[,.;])", "What|What is|What did"
    ),
    "modifier": _Kind(
        0.4,
        rf"\b(?:an?|the|of|and|with|for) ({_NOT_FUNCTION}\w[\w-]{{2,}})"
        rf"(?= {_NOT_FUNCTION}(?!\w+(?:ed|ly)\b)[a-z]{{3,}})",
        "What kind of|What type of|Which|What|What sort of",
    ),
    "aside": _Kind(
        1.0,
        r"(?:\(|\b(?:known as|called|named|termed|such as|including) )(\w[^.;:()\n]{1,50}?)"
        r"(?=[.;)]|, [a-z]{5})",
        "What is another name for|What is|What is an example of|What are|What is the term for",
    ),
    "subject": _Kind(
        0.8,
        r"^(?=[A-Z])(?!(?:It|He|She|They|Th[ie]s|These|There|We|I)\b)((?:[\w'-]+ ){0,5}?[\w'-]+) "
        r"(?=(?:is|are|was|were|has|have|had|can|may|will|[a-z]{3,}ed)\b)",
        "What|What|Who|Which",
    ),
    "phrase": _Kind(
        0.8,
        rf"(?:^|\b(?:an?|the|its|their|his|her|is|are|and|{_PREPOSITIONS.replace(' ', '|')}) )"
        rf"({_NOUNS}(?:(?:, {_NOUNS})*,? (?:and|or) {_NOUNS}| of (?:the )?{_NOUNS})?)",
        "What|What|What is|What was|What are|What did|What does|Which|What kind of|What type of",
    ),
}
_PATTERNS = {name: re.compile(kind.pattern) for name, kind in _KINDS.items()}
_WORD = re.compile(r"[$£€]?\w+(?:[-'.,]\w+)*%?")
_OPENER = re.compile(
    rf"(?:\w+ )?(?:[Ww]hat|[Ww]hich)(?: (?:type|kind) of)? {_NOT_FUNCTION}[a-z]+\b|Who\b|Where\b"
)


class Cloze:
    """Makes questions, borrowing openers ("Which river") from labelled ones with like answers."""

    def __init__(self, labelled: Iterable[Labelled]) -> None:
        self._openers_by_last_word: dict[str, list[str]] = defaultdict(list)
        self._stray_words: list[str] = []  # people's questions have words that the text lacks
        for question in labelled:
            self._stray_words += filter(_is_common_noun, question.question.split()[2:4])
            if opener := _OPENER.match(question.question):
                self._openers_by_last_word[_last_word(question.answer)].append(opener[0])

    def ask(self, text: str, sentences: Sequence[Span], rng: Random) -> Iterator[tuple[str, Span]]:
        """Questions about `text`, each with its answer's place, until the candidates run out."""
        candidates = [
            (kind, (start + match.start(1), start + match.end(1)), (start, end))
            for start, end in sentences
            for kind, pattern in _PATTERNS.items()
            for match in pattern.finditer(text[start:end])
        ]
        candidates.sort(key=lambda candidate: rng.expovariate(_KINDS[candidate[0]].weight))
        for kind, (start, end), (first, last) in candidates:
            before, after = _WORD.findall(text, first, start), _WORD.findall(text, end, last)
            opener = self._opener(kind, text[start:end], rng)
            if kind in ("count", "modifier") and after:
                opener += " " + after.pop(0)
            elif kind == "name" and before and _is_common_noun(before[-1]) and rng.random() < 0.6:
                opener = f"{rng.choice(('What', 'Which'))} {before.pop()}"  # "the river Tweed"
            if in_order := rng.random() < GRAMMATICAL_SHARE:
                opener, before, after = _invert(opener, before, after, rng)
            else:
                before, after = _blur(before[::-1], rng)[::-1], _blur(after, rng)
            if sum(word.lower() not in _FUNCTION_WORDS for word in before + after) < 3:
                continue
            topic = _topic(text[:first], rng) if rng.random() < 0.45 else []
            if self._stray_words and rng.random() < STRAY_SHARE:
                side = rng.choice((before, after))
                side.insert(rng.randint(0, len(side)), rng.choice(self._stray_words))
            question = _arrange(opener, before, after, topic, in_order, rng)
            if f" {text[start:end]}" not in question:
                yield question, (start, end)

    def _opener(self, kind: str, answer: str, rng: Random) -> str:
        borrowed = self._openers_by_last_word.get(_last_word(answer))
        if borrowed and kind in ("name", "place", "phrase") and rng.random() < 0.7:
            return rng.choice(borrowed)
        return rng.choice(_KINDS[kind].openers.split("|"))


def _last_word(answer: str) -> str:
    return answer.rpartition(" ")[2]


def _is_common_noun(word: str) -> bool:
    """A guess, which also passes adjectives and some verbs."""
    is_plain = word.isalpha() and word.islower() and word not in _FUNCTION_WORDS
    return is_plain and not word.endswith(("ed", "ly", "ing"))


def _invert(
    opener: str, before: list[str], after: list[str], rng: Random
) -> tuple[str, list[str], list[str]]:
    """Nearer to English: "the mill was built in" and "When did" give "When was the mill built"."""
    following = (0, 0, 3, 5, 8) if len(before) > 3 else (5, 8, 11)
    before, after = before[-rng.randint(5, 14) :], after[: rng.choice(following)]
    if before and before[-1] in ("a", "an", "the"):
        before.pop()
    if before and before[-1] in ("in", "on", "at") and opener.startswith(("When", "Where", "In")):
        before.pop()
    verbs = [word for word in before[1:] if word in _AUXILIARIES.split()]
    if verbs:
        before.remove(verbs[-1])
        head, _, last = opener.rpartition(" ")
        opener = f"{head if last in _AUXILIARIES.split() else opener} {verbs[-1]}"
    return opener, before, after


def _blur(words: list[str], rng: Random) -> list[str]:
    """Some of `words`, which run outward from the answer; at times not the nearest ones."""
    skipped = rng.choice((0, 0, 0, 0, 0, 1, 2, 4))
    kept_share = rng.uniform(0.6, 1.0)
    nearby = words[skipped : skipped + rng.randint(0, 12)]
    return [word for word in nearby if rng.random() < kept_share]


def _topic(earlier_text: str, rng: Random) -> list[str]:
    """People name the subject in a question even where the sentence says only "it"."""
    earlier_words = _WORD.findall(earlier_text)
    starts = [at for at, word in enumerate(earlier_words) if word.lower() not in _FUNCTION_WORDS]
    if not starts:
        return []
    start = rng.choice([at for at in starts if earlier_words[at].istitle()] or starts)
    return earlier_words[start : start + rng.randint(1, 3)]


def _arrange(
    opener: str, before: list[str], after: list[str], topic: list[str], in_order: bool, rng: Random
) -> str:
    if before and before[0].lower() in _FUNCTION_WORDS:
        before = [before[0].lower(), *before[1:]]
    if in_order:
        parts = [[opener], before, after]
    elif rng.random() < 0.15:
        parts = [before, [opener.lower()], after]
    else:
        cut = rng.randint(0, len(before)) if rng.random() < 0.3 else 0
        parts = [before[:cut], before[cut:], after]
        if rng.random() < 0.5:
            rng.shuffle(parts)
        parts.insert(0, [opener])
    parts.insert(rng.randint(1, len(parts)), topic)
    question = " ".join(word for part in parts for word in part)
    return f"{question[0].upper()}{question[1:]}?"
