"""WikiText-2 (Merity et al., 2016) by PICASO's protocol.

Each passage is cut in half. The first half retrieves among the halves of all other passages, and
the loss is taken on the second.
"""

from pathlib import Path

import msgspec

from statecache.errors import InputError
from statecache.eval.records import find, read_lines, read_records
from statecache.eval.tasks.task import (
    PICASO,
    VERBATIM,
    Draw,
    Exam,
    Example,
    RetrievalTask,
    segments,
)

FILES = ("wiki.test.raw", "wiki.valid.raw", "wiki.valid.raw.txt.gz", "valid.articles.jsonl.gz")
LEAST_WORDS = 16  # a shorter line is a caption or an item of a list


class _Article(msgspec.Struct):
    text: str


class WikiText(RetrievalTask):
    scoring = "perplexity"
    defaults = (
        PICASO
        | VERBATIM
        | {"compose": ["concat", "picaso-r", "caso", "soup"], "k": list(range(11))}
    )

    def load(self, data: Path, draw: Draw) -> Exam:
        passages = [segments(passage.split(), 2) for passage in read_passages(data)]
        examples = (Example(first, [second], hidden=[first, second]) for first, second in passages)
        return Exam(draw.limited(examples), [half for halves in passages for half in halves])


def read_passages(data: Path) -> list[str]:
    """From the official running text, or from JSON Lines of articles. A passage is a line."""
    path = find(data, "wikitext2", *FILES)
    lines = read_lines(path)
    if ".jsonl" in path.suffixes:
        articles = read_records(path, lambda fields: msgspec.convert(fields, _Article))
        lines = (line for article in articles for line in article.text.split("\n"))
    prose = (line.strip() for line in lines if not line.lstrip().startswith("= "))
    if passages := [line for line in prose if len(line.split()) >= LEAST_WORDS]:
        return passages
    raise InputError(f"{path} has no line of {LEAST_WORDS} words or more: check --data")
