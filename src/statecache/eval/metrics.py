"""SQuAD's two scores, and what suits answers in whole sentences.

A score is the best over the accepted answers, from 0 to 1.
"""

import re
import string
from collections import Counter
from collections.abc import Sequence

JUDGED_WORDS = 80  # or quoting a whole page would be right

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def exact_match(answer: str, accepted: Sequence[str]) -> float:
    return float(_words(answer) in map(_words, accepted))


def contains(answer: str, accepted: Sequence[str]) -> float:
    given = f" {' '.join(_words(answer))} "
    return float(any(f" {' '.join(_words(text))} " in given for text in accepted))


def f1(answer: str, accepted: Sequence[str]) -> float:
    given = Counter(_words(answer))

    def against(wanted: Counter[str]) -> float:
        shared = (given & wanted).total()
        return 2 * shared / (given.total() + wanted.total()) if shared else 0.0

    return max(against(Counter(_words(text))) for text in accepted)


def has_phrases(answer: str, must: Sequence[Sequence[str]]) -> bool:
    """Whether its opening holds one alternative from every list."""
    given = opening(answer)
    return all(any(normalised(phrase) in given for phrase in phrases) for phrases in must)


def first_word(answer: str) -> str:
    return match[0] if (match := re.search(r"\w+(?:[-']\w+)*", normalised(answer))) else ""


def opening(answer: str) -> str:
    return " ".join(normalised(answer).split()[:JUDGED_WORDS])


def normalised(text: str) -> str:
    """In lower case, on one line, and without Markdown's backticks and asterisks."""
    return " ".join(re.sub("[`*]", "", text.lower()).split())


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()
