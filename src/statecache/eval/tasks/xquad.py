"""XQuAD (Artetxe et al., 2020): part of SQuAD, translated. A question has one id in every file."""

import re
import unicodedata
from pathlib import Path
from typing import Literal

from statecache.errors import InputError, UsageError
from statecache.eval.records import find
from statecache.eval.tasks.squad import Paragraph, ParagraphTask, read_paragraphs
from statecache.eval.tasks.task import Count, Dataset, Example, Sampler

Language = Literal["ar", "de", "el", "en", "es", "hi", "ro", "ru", "th", "tr", "vi", "zh"]

# As in MLQA (Lewis et al., 2020), answers are compared without their articles.
_ARTICLES = {
    "ar": r"\b\u0627\u0644",
    "de": r"\b(eine?|eine[mnrs]|de[mnrs]|die|das)\b",
    "es": r"\b(un|unas?|unos|el|las?|los)\b",
    "vi": r"\b(của|là|cái|chiếc|những)\b",
}
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3400-\u9fff]")  # Thai and Han count by the character
# The dot that lower case leaves of a Turkish capital I, and Arabic's optional vowels.
_MARKS = re.compile(r"[\u0307\u0640\u064b-\u065f\u0670]")


class Xquad(ParagraphTask):
    language: Language = "en"  # of the paragraphs, and so of the answers
    asked_in: Literal["same", Language] = "same"  # the language of the questions
    skip: Count = 0  # ask nothing about so many paragraphs, at the start
    paragraphs: Count = 0  # search only so many, evenly spaced after `skip`; 0 searches all

    def load(self, data: Path, sampler: Sampler) -> Dataset:
        searched = translated = _read(data, self.language)
        if self.asked_in not in ("same", self.language):
            if not data.is_dir():
                raise UsageError("asked_in needs a second file: give --data their folder")
            translated = _read(data, self.asked_in)
        questions = {qa.id: qa.question for paragraph in translated for qa in paragraph.qas}
        asked = searched[self.skip :]
        if self.paragraphs:
            searched = asked = asked[:: max(1, len(asked) // self.paragraphs)][: self.paragraphs]
        examples = [
            Example(questions[qa.id], qa.accepted, gold=[paragraph.context])
            for paragraph in asked
            for qa in paragraph.qas
            if qa.id in questions
        ]
        return Dataset(sampler.limited(examples), [paragraph.context for paragraph in searched])

    def normalised(self, answer: str) -> str:
        text = unicodedata.normalize("NFKC", answer).casefold().replace("\u0131", "i")
        text = "".join(it for it in _MARKS.sub("", text) if unicodedata.category(it)[0] != "P")
        if articles := _ARTICLES.get(self.language):
            text = re.sub(articles, " ", text)
        return _UNSPACED.sub(r" \g<0> ", text)


def _read(data: Path, language: str) -> list[Paragraph]:
    path = find(data, "xquad", f"xquad.{language}.json", f"{language}.jsonl.gz")
    paragraphs = [*read_paragraphs(path)]
    if any(qa.id is None for paragraph in paragraphs for qa in paragraph.qas):
        raise InputError(f"a question in {path} has no id, to pair it by: check --data")
    return paragraphs
