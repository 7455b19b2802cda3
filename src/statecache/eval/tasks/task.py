"""What a task gives the runner: a dataset, and the settings of its paper."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from random import Random
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta

from statecache.answer import Turn
from statecache.errors import UsageError
from statecache.eval.records import Text
from statecache.settings import NO_EMBEDDER
from statecache.store.chunks import Chunk

Item = TypeVar("Item")
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Scoring = Literal["answer", "verdict", "perplexity", "choice", "attribution"]
Defaults = dict[str, Any]  # of settings and parameters; a list makes rows

# In the papers, a document is one chunk, and its state is exact.
PAPERS: Defaults = {"chunk_tokens": 8192, "reread": 0, "codec": "fp32"}
PICASO = PAPERS | {"weighting": "uniform", "retriever": "dense"}
NO_RETRIEVAL = PICASO | {"retriever": "bm25", "embedder": NO_EMBEDDER}
NO_TEMPLATE: Defaults = {"prefix": "", "template": "{question}"}  # a text is continued
SOUP: Defaults = {"compose": "soup", "decode": "free"}
SOUPING = NO_RETRIEVAL | SOUP
WEIGHTED_SOUPING = PAPERS | SOUP | {"weighting": ["uniform", "retriever", "static", "router"]}


class Option(NamedTuple):
    text: str
    prefix: str = ""  # is read after the question, but not scored


class Example(NamedTuple):
    """Documents are identified by their text."""

    question: str
    answers: Sequence[str]  # all that are accepted; a likelihood is the first one's
    gold: Sequence[str] = ()  # the documents that hold the answer
    pool: Sequence[str] = ()  # to be composed in this order, unless the task retrieves
    excluded: Sequence[str] = ()  # from retrieval, and from the distractors
    options: Sequence[Option] = ()
    label: int = 0  # the index of the right option
    must: Sequence[Sequence[str]] = ()  # in place of answers: a phrase from each of these lists
    evidence: Sequence[str] = ()  # how each passage that the answer needs begins, normalised
    kind: str | None = None
    history: Sequence[Turn] = ()
    first: str | None = None  # is asked before it, and with the model's answer ends the history

    @property
    def is_answerable(self) -> bool:
        return bool(self.answers or self.must)

    def alone(self) -> "Example":
        return self._replace(history=(), first=None)


class Dataset(NamedTuple):
    examples: Sequence[Example]
    corpus: Sequence[str] = ()  # to retrieve from, or to give BM25 its statistics
    note: str | None = None  # for the user, about the data


class Sampler(Random):
    """A task's seeded randomness."""

    def __init__(self, seed: int, limit: int | None) -> None:
        super().__init__(seed)
        self._limit = limit

    def limited(self, items: Iterable[Item]) -> list[Item]:
        """Those that `--limit` keeps. Call it first, so that every row has the same."""
        listed = list(items)
        return [listed[at] for at in sorted(self.shuffled(range(len(listed)))[: self._limit])]

    def shuffled(self, items: Sequence[Item]) -> list[Item]:
        return self.sample(items, len(items))

    def distractors(self, documents: Sequence[str], count: int, but: Sequence[str]) -> list[str]:
        """`count` of the distinct `documents`, none of them in `but`."""
        drawn = self.sample(documents, min(len(documents), count + len(but)))
        others = [document for document in drawn if document not in but][:count]
        if len(others) < count:
            raise UsageError(
                f"a row needs {count} other documents, but the data has only {len(others)}: "
                "ask for fewer with --set"
            )
        return others


class Task(msgspec.Struct, kw_only=True):
    """The fields of a task are its parameters, which `--set` reaches like any setting."""

    scoring: ClassVar[Scoring] = "answer"
    defaults: ClassVar[Defaults] = {}
    uses_user_store: ClassVar[bool] = False  # rather than a temporary one, of its own documents
    may_decline: ClassVar[bool] = False  # most published scores are of models that always answer

    def load(self, data: Path, sampler: Sampler) -> Dataset:
        raise NotImplementedError

    def is_gold(self, example: Example, chunk: Chunk) -> bool:
        return any(chunk.text in document for document in example.gold)

    def is_found(self, example: Example, chunks: Sequence[Chunk]) -> bool:
        return any(self.is_gold(example, chunk) for chunk in chunks)

    def is_right(self, example: Example, reply: str) -> bool:
        """For the scoring `verdict`, of an example that has an answer."""
        raise NotImplementedError

    def normalised(self, answer: str) -> str:
        """Before SQuAD's own normalisation, which knows only English."""
        return answer

    def is_search_only(self) -> bool:
        return False

    def has_states_only(self) -> bool:
        return False

    def most_chunks(self) -> int | None:
        """Of a pool. Search chooses which."""
        return None


class RetrievalTask(Task):
    """Its chunks are retrieved. Those of any other task are its examples' pools."""

    # The order in which the retrieved chunks are composed.
    order: Literal["best-last", "best-first", "shuffled"] = "best-last"

    def has_oracle_retrieval(self) -> bool:
        """Whether the best gold chunk stands in for retrieval, to show what retrieval loses."""
        return False


class ChoiceTask(Task):
    """With no context. The prompt lists the options in up to `orders` orders, or not at all."""

    orders: Annotated[int, Meta(ge=0, le=5040)] = 0  # the most orders of a question's options

    scoring = "choice"
    defaults = NO_RETRIEVAL | {"compose": "none"}


class ChoiceRow(msgspec.Struct):
    """The flat form that every multiple-choice dataset may take."""

    question: Text
    choices: list[Text]
    answer: int  # counts from 0

    def example(self) -> Example:
        return multiple_choice(self.question, self.choices, self.answer)


def multiple_choice(question: str, texts: Sequence[str], label: int) -> Example:
    """Raises ValueError, for which `read_records` names the row."""
    if not 0 <= label < len(texts):
        raise ValueError("its answer is none of its choices")
    return Example(question, [texts[label]], options=[*map(Option, texts)], label=label)


def segments(words: Sequence[str], count: int) -> list[str]:
    """`count` texts of about equal length, or fewer if the words run out."""
    cuts = sorted({len(words) * at // count for at in range(count + 1)})
    return [" ".join(words[start:end]) for start, end in pairwise(cuts)]
