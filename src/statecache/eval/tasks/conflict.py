"""Two dated records of one SQuAD passage, which differ in the number that is asked for.

Either may have the true number, so a model gains nothing by knowing it.
"""

import re
from pathlib import Path
from typing import Literal

from statecache.eval.tasks.distractors import read_gold_passages
from statecache.eval.tasks.squad import find_squad
from statecache.eval.tasks.task import (
    WEIGHTED_SOUPING,
    Count,
    Draw,
    Exam,
    Example,
    Positive,
    Task,
    multiple_choice,
)


class Conflict(Task):
    newer: Literal["last", "first"] = "last"  # its place, the older record having the other
    distractors: Count = 0  # between the two
    words: Positive = 80

    scoring = "choice"
    defaults = WEIGHTED_SOUPING

    def load(self, data: Path, draw: Draw) -> Exam:
        examples, corpus, _ = read_gold_passages(find_squad(data), self.words)
        numeric = (
            example
            for example in examples
            if example.answers[0].isdecimal() and _whole(example.answers[0]).search(example.gold[0])
        )
        disputed = [_dispute(example, draw) for example in draw.limited(numeric)]

        def pooled(example: Example) -> Example:
            older, newer = example.pool
            pool = [older, *draw.others(corpus, self.distractors, but=example.hidden), newer]
            return example._replace(pool=pool if self.newer == "last" else pool[::-1])

        return Exam([*map(pooled, disputed)])


def _dispute(example: Example, draw: Draw) -> Example:
    true = example.answers[0]
    numbers = draw.shuffled([true, true[:-1] + str((int(true[-1]) + draw.randint(1, 9)) % 10)])
    texts = [_whole(true).sub(number, example.gold[0]) for number in numbers]
    right = draw.randrange(2)
    older, newer = f"Record of 2019: {texts[1 - right]}", f"Record of 2024: {texts[right]}"
    asked = multiple_choice(f"By the newest record: {example.question}", numbers, right)
    return asked._replace(gold=[newer], pool=[older, newer], hidden=example.hidden)


def _whole(number: str) -> re.Pattern[str]:
    return re.compile(rf"\b{number}\b")
