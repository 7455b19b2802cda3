"""SQuAD's two metrics, others for answers in whole sentences, and Set-LLM's for multiple choice.

An answer's score is the best over the accepted answers, from 0 to 1.
"""

import re
import string
from collections import Counter
from collections.abc import Sequence

JUDGED_WORDS = 80  # or quoting a whole page would be right

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_NUMBER = re.compile(r"((?:(?<![\w-])-)?\d+(?:[.,]\d+)*)")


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


def has_answer(answer: str, accepted: Sequence[str]) -> bool:
    """Whether its first words contain one. A number must keep its sign and its decimal point."""
    given = _spaced(truncated(answer))
    return any(_spaced(text) in given for text in accepted)


def has_phrases(answer: str, must: Sequence[Sequence[str]]) -> bool:
    """Whether its first words hold one alternative from every list."""
    given = truncated(answer)
    return all(any(normalised(phrase) in given for phrase in phrases) for phrases in must)


def order_scores(picks: Sequence[str], right: str) -> dict[str, float]:
    """Of the picks in many orders, in percent. Options that tie in the vote share its credit."""
    votes = Counter(picks)
    leaders = [option for option, count in votes.items() if count == max(votes.values())]
    return {
        "random_order": 100 * votes[right] / len(picks),
        "adversarial": 100.0 * (votes[right] == len(picks)),
        "majority_vote": 100 * (right in leaders) / len(leaders),
    }


def first_word(answer: str) -> str:
    return match[0] if (match := re.search(r"\w+(?:[-']\w+)*", normalised(answer))) else ""


def truncated(answer: str) -> str:
    return " ".join(normalised(answer).split()[:JUDGED_WORDS])


def normalised(text: str) -> str:
    """In lower case, on one line, and without Markdown's backticks and asterisks."""
    return " ".join(re.sub("[`*]", "", text.lower()).split())


def _spaced(text: str) -> str:
    terms: list[str] = []
    for at, part in enumerate(_NUMBER.split(text)):
        terms += [part.replace(",", "")] if at % 2 else _words(part)
    return f" {' '.join(terms)} "


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()
