"""A needle in a haystack: a made-up fact in WikiText's prose, which is cut into segments."""

from itertools import cycle, islice
from pathlib import Path

from statecache.eval.tasks.task import SOUPING, Draw, Exam, Example, Positive, Task, segments
from statecache.eval.tasks.wikitext import read_passages

KEYS = ("harbour", "orchard", "library", "glacier", "lantern", "market", "bridge", "garden")


class Needle(Task):
    words: Positive = 1000  # in a haystack
    segments: Positive = 8
    haystacks: Positive = 200

    defaults = SOUPING | {"segments": [1, 2, 4, 8, 16, 32]}

    def load(self, data: Path, draw: Draw) -> Exam:
        prose = " ".join(read_passages(data)).split()
        return Exam([self._hide(prose, draw) for _ in draw.limited(range(self.haystacks))])

    def _hide(self, prose: list[str], draw: Draw) -> Example:
        start, key, number = draw.randrange(len(prose)), draw.choice(KEYS), draw.randint(1000, 9999)
        haystack = list(islice(cycle(prose), start, start + self.words))
        # As one word, so that no cut falls inside it.
        needle = f"The magic number of the {key} is {number}."
        haystack.insert(draw.randint(0, self.words), needle)
        pool = segments(haystack, self.segments)
        gold = [segment for segment in pool if needle in segment]
        return Example(f"What is the magic number of the {key}?", [str(number)], gold, pool)
