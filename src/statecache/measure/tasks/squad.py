"""SQuAD (Rajpurkar et al., 2016), asked as a user would ask: with no hint of the paragraph."""

from pathlib import Path

from statecache.measure.datasets import read_paragraphs
from statecache.measure.records import find
from statecache.measure.tasks.task import Draw, Exam, Example, RetrievalTask


class Squad(RetrievalTask):
    def load(self, data: Path, draw: Draw) -> Exam:
        paragraphs = list(read_paragraphs(find_squad(data)))
        examples = (
            Example(asked.question, asked.accepted, gold=[paragraph.context])
            for paragraph in paragraphs
            for asked in paragraph.qas
        )
        return Exam(draw.limited(examples), [paragraph.context for paragraph in paragraphs])


def find_squad(data: Path) -> Path:
    return find(data, "squad", "dev-v1.1.json", "dev.jsonl.gz")
