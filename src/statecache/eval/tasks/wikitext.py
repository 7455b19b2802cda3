"""Tasks on WikiText-2 (Merity et al., 2016)."""

from collections.abc import Iterable, Iterator
from itertools import cycle, islice
from pathlib import Path

import msgspec

from statecache.errors import InputError
from statecache.eval.records import find, read_lines, read_rows
from statecache.eval.tasks.task import (
    NO_TEMPLATE,
    PICASO,
    SOUPING,
    Dataset,
    Example,
    Positive,
    RetrievalTask,
    Sampler,
    Task,
    segments,
)

FILES = ("wiki.test.raw", "wiki.valid.raw", "wiki.valid.raw.txt.gz", "valid.articles.jsonl.gz")
MIN_WORDS = 16  # a shorter line is a caption or an item of a list
NEEDLE_KEYS = ("harbour", "orchard", "library", "glacier", "lantern", "market", "bridge", "garden")


class _Article(msgspec.Struct):
    text: str


class WikiText(RetrievalTask):
    """PICASO's protocol: the loss on a passage's second half.

    Its first half is the query, among the halves of all other passages.
    """

    states_only: bool = False  # leave out a hybrid model's keys and values

    scoring = "perplexity"
    defaults = PICASO | NO_TEMPLATE
    defaults |= {"compose": ["concat", "picaso-r", "caso", "soup"], "k": list(range(11))}

    def load(self, data: Path, sampler: Sampler) -> Dataset:
        pairs = [*map(halves, read_passages(data))]
        examples = (Example(first, [second], excluded=[first, second]) for first, second in pairs)
        return Dataset(sampler.limited(examples), [half for pair in pairs for half in pair])

    def has_states_only(self) -> bool:
        return self.states_only


class Needle(Task):
    """A needle in a haystack: a synthetic fact in prose, which is cut into segments."""

    words: Positive = 1000  # in a haystack
    segments: Positive = 8  # the chunks that a haystack is cut into
    haystacks: Positive = 200  # each with one question

    defaults = SOUPING | {"segments": [1, 2, 4, 8, 16, 32]}

    def load(self, data: Path, sampler: Sampler) -> Dataset:
        prose = " ".join(read_passages(data)).split()
        return Dataset([self._hide(prose, sampler) for _ in sampler.limited(range(self.haystacks))])

    def _hide(self, prose: list[str], sampler: Sampler) -> Example:
        start = sampler.randrange(len(prose))
        haystack = list(islice(cycle(prose), start, start + self.words))
        key, number = sampler.choice(NEEDLE_KEYS), sampler.randint(1000, 9999)
        needle = f"The magic number of the {key} is {number}."
        haystack.insert(sampler.randint(0, self.words), needle)  # as one word, so it is never cut
        pool = segments(haystack, self.segments)
        gold = [segment for segment in pool if needle in segment]
        return Example(f"What is the magic number of the {key}?", [str(number)], gold, pool)


def read_passages(data: Path) -> list[str]:
    """From the official running text, or from JSON Lines of articles. A passage is a line."""
    path = find(data, "wikitext2", *FILES)
    lines = read_lines(path)
    if ".jsonl" in path.suffixes:
        lines = (line for row in read_rows(path, _Article) for line in row.text.split("\n"))
    if passages := [*passages_in(lines)]:
        return passages
    raise InputError(f"{path} has no line of {MIN_WORDS} words or more: check --data")


def passages_in(lines: Iterable[str]) -> Iterator[str]:
    prose = (line.strip() for line in lines if not line.lstrip().startswith("= "))
    return (line for line in prose if len(line.split()) >= MIN_WORDS)


def halves(passage: str) -> list[str]:
    return segments(passage.split(), 2)
