"""SQuAD (Rajpurkar et al., 2016), asked as a user would ask: with no hint of the paragraph."""

from pathlib import Path
from typing import Literal

from statecache.eval.paragraphs import read_paragraphs
from statecache.eval.records import find
from statecache.eval.tasks.task import Draw, Exam, Example, RetrievalTask
from statecache.store.chunks import Chunk

Domain = Literal["reddit", "amazon", "nyt", "new_wiki"]  # of SQuADShifts (Miller et al., 2020)


class Squad(RetrievalTask):
    domain: Literal["wikipedia", Domain] = "wikipedia"
    casual: bool = False  # in lower case, with no question mark
    gold_only: bool = False  # no retrieval: the one chunk that holds the answer

    def load(self, data: Path, draw: Draw) -> Exam:
        file = find_squad(data) if self.domain == "wikipedia" else find_shifted(data, self.domain)
        paragraphs = list(read_paragraphs(file))
        examples = (
            Example(self._typed(asked.question), asked.accepted, gold=[paragraph.context])
            for paragraph in paragraphs
            for asked in paragraph.qas
        )
        return Exam(draw.limited(examples), [paragraph.context for paragraph in paragraphs])

    def is_gold(self, example: Example, chunk: Chunk) -> bool:
        holds_answer = any(answer in chunk.text for answer in example.answers)
        return holds_answer and super().is_gold(example, chunk)

    def is_given_gold(self) -> bool:
        return self.gold_only

    def _typed(self, question: str) -> str:
        return question.lower().rstrip("? ") if self.casual else question


def find_squad(data: Path) -> Path:
    return find(data, "squad", "dev-v1.1.json", "dev.jsonl.gz")


def find_shifted(data: Path, domain: Domain) -> Path:
    official = "amazon_reviews" if domain == "amazon" else domain
    return find(data, "squadshifts", f"{official}_v1.0.json", f"{domain}.jsonl.gz")
