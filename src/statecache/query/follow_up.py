"""Whether a question follows up on the last turn, and if so, its search.

The question is searched alone, and so is the last turn, which finds its answer's passage again.
A follow-up's chunks are ranked by both. Any other question is answered as if it were the first.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from statecache.answer import RECENT_TURNS, Turn
from statecache.decode.confidence import sigmoid
from statecache.query.search import Searcher
from statecache.query.wording import cues_of, is_recalling, is_small_talk, stems_of
from statecache.retrieve.hybrid import Hit, best_first
from statecache.store.chunks import Chunk

DEPTH = 24  # hits of each search, at the least
QUESTION_CHARS, ANSWER_WORDS = 300, 30  # that are used of an earlier turn
# A weak follow-up only breaks near ties, so the benefit of the doubt costs little.
MIN_PROBABILITY = 0.1
LIKELY = 0.5  # is needed where the two searches share no hit, and so there is no tie to break
# Times the root of the probability. Under 0.4, the subject alone cannot outrank the question.
SUBJECT_WEIGHT = 1.6
REPEAT_WORDS = 6  # a longer answer shows for itself what it is about


class Thread(NamedTuple):
    """A question in its conversation."""

    question: str
    history: Sequence[Turn] = ()
    earlier: Sequence[Turn] = ()  # those it leans on: the one that named the subject, and the last
    hits: Sequence[Hit] = ()  # best first; none if it is to be searched alone

    @property
    def subject(self) -> str:
        return " ".join(turn.question for turn in self.earlier)

    @property
    def in_full(self) -> str:
        return " ".join([*(turn.question for turn in self.earlier), self.question])

    def only_repeats(self, answer: str, chunk: Chunk) -> bool:
        """Whether "and the dog?" got the cat's name again, from a chunk with no word of a dog."""
        if not (self.earlier and cues_of(self.question).continues):
            return False
        said, new = self.earlier[-1].answer, stems_of(self.question) - stems_of(self.subject)
        is_same = bool(said) and said in answer and len(answer.split()) <= REPEAT_WORDS
        source = f"{chunk.origin.path} {chunk.full_text}"
        return is_same and bool(new) and new.isdisjoint(stems_of(source))


def follow(question: str, history: Sequence[Turn], searcher: Searcher | None, k: int) -> Thread:
    """With k hits or more, if there are so many. Without a `searcher`, the wording decides."""
    alone = Thread(question, history)
    if not (earlier := _antecedents(history)) or is_recalling(question):
        return alone
    thread = alone._replace(earlier=earlier)
    if searcher is None:
        return thread if _probability(question) >= LIKELY else alone

    depth = max(k, DEPTH)
    searches = question, f"{thread.subject} {earlier[-1].answer}"
    own, last = (_Ranking(searcher.hits(it, depth, quiet=True), depth) for it in searches)
    agreement = max((share * last.share(text) for text, share in own.shares.items()), default=0)
    probability = _probability(question, agreement)
    if probability < (MIN_PROBABILITY if agreement else LIKELY):
        return alone

    weight, scale = SUBJECT_WEIGHT * math.sqrt(probability), (own.spread + last.spread) / 2
    hits = [
        hit._replace(score=own.floor + scale * (own.share(text) + weight * last.share(text)))
        for text, hit in (last.hits | own.hits).items()
    ]
    return thread._replace(hits=best_first(hits))


def _probability(question: str, agreement: float = 0.0) -> float:
    """That it is a follow-up. `agreement` is 1 if it has the last turn's best hit for its own.

    A logistic regression, fitted on five manuals of configs/reader.
    """
    cues = cues_of(question)
    for_it = 4.0 * cues.continues + 4.9 * cues.pronoun + 0.9 * cues.compares + 4.4 * agreement
    return sigmoid(1.1 + for_it - 3.5 * math.log1p(cues.content_words))


def _antecedents(history: Sequence[Turn]) -> list[Turn]:
    recent = [
        Turn(turn.question[-QUESTION_CHARS:], _first_words(turn.answer))
        for turn in history[-RECENT_TURNS:]
        if turn.question.strip() and not is_small_talk(turn.question)
    ]
    standing = (
        at for at in reversed(range(len(recent))) if _probability(recent[at].question) < LIKELY
    )
    first = next(standing, 0)
    return recent[first : first + 1] + recent[first + 1 :][-1:]


def _first_words(answer: str) -> str:
    return " ".join(answer[:QUESTION_CHARS].split()[:ANSWER_WORDS])


class _Ranking:
    """One search's scores from 0 to 1, so that every retriever's are alike. Keys are digests."""

    def __init__(self, hits: Sequence[Hit], depth: int) -> None:
        self.hits = {hit.chunk.text_digest: hit for hit in hits}
        scores = {text: hit.score or 0.0 for text, hit in self.hits.items()}
        # If BM25 ran out of matches, the other texts score 0.
        ran_out = len(hits) < depth and all(hit.cosine is None for hit in hits)
        self.floor = min([*scores.values(), *[0.0] * ran_out])
        self.spread = max(scores.values(), default=0.0) - self.floor
        self.shares = {text: (it - self.floor) / (self.spread or 1) for text, it in scores.items()}

    def share(self, text: str) -> float:
        return self.shares.get(text, 0.0)
