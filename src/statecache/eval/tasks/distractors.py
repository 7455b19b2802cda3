"""A question's gold passage among others drawn at random, on sets in SQuAD's form."""

from pathlib import Path
from typing import Literal

from statecache.corpus.chunker import chunk_spans
from statecache.eval.paragraphs import read_paragraphs
from statecache.eval.tasks.squad import Domain, find_shifted, find_squad
from statecache.eval.tasks.task import (
    GIVEN,
    WEIGHTED_SOUPING,
    Count,
    Draw,
    Exam,
    Example,
    Positive,
    Task,
)


class Distractors(Task):
    distractors: Count = 4
    place: Literal["random", "first", "middle", "last"] = "random"  # of the gold passage
    words: Positive = 80  # the most in a passage

    defaults = WEIGHTED_SOUPING | {"distractors": [0, 1, 3, 7, 31, 127]}

    def load(self, data: Path, draw: Draw) -> Exam:
        examples, corpus, _ = read_gold_passages(self.file(data), self.words)

        def pooled(example: Example) -> Example:
            count = self.distractors
            pool = draw.others(corpus, count, but=example.hidden)
            places = {"random": draw.randint(0, count), "first": 0, "middle": count // 2}
            pool.insert(places.get(self.place, count), example.gold[0])
            return example._replace(pool=pool)

        return Exam([*map(pooled, draw.limited(examples))], corpus)

    def file(self, data: Path) -> Path:
        return find_squad(data)


class SquadShifts(Distractors):
    """Miller et al., 2020."""

    domain: Domain = "reddit"

    def file(self, data: Path) -> Path:
        return find_shifted(data, self.domain)


class Attribution(Distractors):
    scoring = "attribution"
    defaults = GIVEN | {"compose": ["concat", "picaso-r", "caso", "soup"]}


def read_gold_passages(path: Path, words: int) -> Exam:
    """Paragraphs cut at sentence ends. The rest of a question's own paragraph is `hidden`."""
    examples, corpus = [], []
    for paragraph in read_paragraphs(path):
        text = paragraph.context
        spans = list(chunk_spans(text, words, lambda piece: len(piece.split())))
        passages = [text[start:end] for start, end in spans]
        corpus += passages
        for asked in paragraph.qas:
            first, last = asked.span(text) or (-1, -1)
            if gold := [text[start:end] for start, end in spans if start <= first and last <= end]:
                examples.append(Example(asked.question, asked.accepted, gold, hidden=passages))
    return Exam(examples, list(dict.fromkeys(corpus)))
