"""HotpotQA (Yang et al., 2018): two gold documents, its own distractors, then other questions'."""

from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from statecache.eval.records import Fields, Text, find, read_records
from statecache.eval.tasks.task import SOUPING, Draw, Exam, Example, Task


class _Paragraph(msgspec.Struct):
    title: str
    text: str
    gold: bool


class _Row(msgspec.Struct):
    question: Text
    answers: Annotated[list[str], Meta(min_length=1)]
    paragraphs: list[_Paragraph]


class _Official(msgspec.Struct):
    question: Text
    answer: str
    supporting_facts: list[tuple[str, int]]
    context: list[tuple[str, list[str]]]

    def flat(self) -> _Row:
        gold = {title for title, _ in self.supporting_facts}
        paragraphs = [_Paragraph(t, "".join(sentences), t in gold) for t, sentences in self.context]
        return _Row(self.question, [self.answer], paragraphs)


class HotpotQA(Task):
    documents: Annotated[int, Meta(ge=2)] = 10

    defaults = SOUPING | {"documents": [2, 5, 10, 32, 256]}

    def load(self, data: Path, draw: Draw) -> Exam:
        path = find(data, "hotpotqa", "hotpot_dev_distractor_v1.json", "dev_sample.jsonl.gz")
        examples = list(read_records(path, _parse))
        corpus = list(dict.fromkeys(text for example in examples for text in example.pool))

        def pooled(example: Example) -> Example:
            own = [*dict.fromkeys([*example.gold, *example.pool])]
            pool = own[: max(self.documents, len(example.gold))]
            pool += draw.others(corpus, max(0, self.documents - len(pool)), but=own)
            return example._replace(pool=draw.shuffled(pool))

        return Exam([*map(pooled, draw.limited(examples))], corpus)


def _parse(fields: Fields) -> Example:
    is_official = "context" in fields
    row = (
        msgspec.convert(fields, _Official).flat() if is_official else msgspec.convert(fields, _Row)
    )
    is_gold = {f"{each.title}: {each.text}": each.gold for each in row.paragraphs}
    return Example(row.question, row.answers, gold=[*filter(is_gold.get, is_gold)], pool=[*is_gold])
