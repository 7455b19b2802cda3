"""SQuAD (Rajpurkar et al., 2016), asked as a user would ask: with no hint of the paragraph."""

from pathlib import Path

from statecache.measure.datasets import read_paragraphs
from statecache.measure.records import find
from statecache.measure.tasks.task import Draw, Exam, Example, RetrievalTask
from statecache.store.chunks import Chunk


class Squad(RetrievalTask):
    def load(self, data: Path, draw: Draw) -> Exam:
        paragraphs = list(read_paragraphs(find_squad(data)))
        examples = (
            Example(asked.question, asked.accepted, gold=[paragraph.context])
            for paragraph in paragraphs
            for asked in paragraph.qas
        )
        return Exam(draw.limited(examples), [paragraph.context for paragraph in paragraphs])

    def is_gold(self, example: Example, chunk: Chunk) -> bool:
        holds_answer = any(answer in chunk.text for answer in example.answers)
        return holds_answer and super().is_gold(example, chunk)


def find_squad(data: Path) -> Path:
    return find(data, "squad", "dev-v1.1.json", "dev.jsonl.gz")
