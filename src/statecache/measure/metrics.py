"""SQuAD's two scores, and one for answers in whole sentences.

Each is the best over the accepted answers, from 0 to 1.
"""

import re
import string
from collections import Counter
from collections.abc import Sequence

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


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()
