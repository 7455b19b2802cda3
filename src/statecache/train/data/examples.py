"""Chunks, cut as `encode` cuts them, and tokenized questions about them."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from random import Random
from typing import NamedTuple

from statecache.corpus.chunker import Span, chunk_spans, sentence_spans
from statecache.errors import ModelError
from statecache.model.folder import Model
from statecache.model.tokenizer import Prompts
from statecache.settings import Settings
from statecache.train import recipe
from statecache.train.data.augment import Restyled, SimilarTokens, restyle
from statecache.train.data.bm25 import terms
from statecache.train.data.cloze import Cloze
from statecache.train.data.sources import Labelled, LoadedSource, Record

SHORTER_SHARE = 0.25  # of passages get a lower limit, so that their cuts differ between epochs
# With this share of its words, a synthetic question finds its chunk about as often as a person's.
SEARCHED_SHARE = 0.55
_ARTICLE = re.compile(r"(?:[Tt]he|an?)\s+")


class Chunk(NamedTuple):
    text: str
    tokens: list[int]  # without the separator
    spans: list[Span]  # of each token in the text
    task: str
    is_prose: bool  # it came without questions
    swaps: Sequence[int]  # what each token id becomes, under the `disguise` of its neighbourhood


class Example(NamedTuple):
    prompt: list[int]
    target: list[int]
    terms: list[str]  # what the retriever is asked
    gold: Sequence[int]  # the chunks that it needs; the first holds the answer
    quoted: slice | None = None  # the answer, in that chunk's tokens
    excluded: Sequence[int] = ()  # chunks that must stay out of its pool
    labelled: bool = False


class ExampleMaker:
    def __init__(
        self,
        config: recipe.Batches,
        model: Model,
        settings: Settings,
        sources: Sequence[LoadedSource],
    ) -> None:
        self._config, self._tokenizer = config, model.tokenizer
        self.prompts = Prompts(model.tokenizer, settings)
        self.max_tokens = settings.chunk_tokens - len(self.prompts.separator)
        if (end := self.prompts.end) is None:
            raise ModelError(f"{model.tokenizer.path} has no token to end an answer: add one")
        self.end = end
        self.similar = SimilarTokens(model)
        self._cloze = Cloze(q for s in sources for record in s.records for q in record.questions)

    def add_neighbourhood(
        self, chunks: list[Chunk], source: LoadedSource, count: int, rng: Random
    ) -> list[Example]:
        """Append about `count` chunks, and return the labelled questions that they answer."""
        swaps = self.similar.disguise(rng.uniform(0, source.config.disguise), rng)
        wanted, examples = len(chunks) + count, []
        for record in source.neighbourhood(rng):
            examples += self._add_record(chunks, record, source.config, swaps, rng)
            if len(chunks) >= wanted:
                break
        return examples

    def synthetic(self, chunk: Chunk, at: int, rng: Random) -> Iterator[Example]:
        """Examples that need no label, about the batch's chunk number `at`."""
        if chunk.task == "continuation" and len(chunk.tokens) >= 2:
            tokens = chunk.tokens[: self._config.question_tokens]
            half = len(tokens) // 2
            opening = chunk.text[: chunk.spans[half][0]]
            yield Example(tokens[:half], tokens[half:], terms(opening), gold=[], excluded=[at])
        elif chunk.task == "questions":
            for question, span in self._cloze.ask(chunk.text, sentence_spans(chunk.text), rng):
                if example := self._example(question, chunk, [at], span, rng):
                    yield example._replace(
                        prompt=self.similar.reword(example.prompt, self._config.reword, rng),
                        terms=[term for term in example.terms if rng.random() < SEARCHED_SHARE],
                    )

    def _add_record(
        self,
        chunks: list[Chunk],
        record: Record,
        source: recipe.Source,
        swaps: Sequence[int],
        rng: Random,
    ) -> list[Example]:
        encode = cache(self._tokenizer.encode_with_spans)  # the chunker counts what is kept, too
        needed = {at for q in record.questions for at in (q.holder, *q.support)}
        layouts: dict[int, tuple[Restyled, dict[int, Span]]] = {}
        # The passages that are needed come first, as a full batch drops the last chunks.
        for at, passage in sorted(enumerate(record.passages), key=lambda p: p[0] not in needed):
            plain = rng.random() >= source.restyle
            styled = Restyled(passage.text, []) if plain else restyle(passage, rng)
            limit = self.max_tokens
            if rng.random() < SHORTER_SHARE * (source.restyle > 0):
                limit = rng.randint(limit // 2 + 1, limit)
            cuts = list(chunk_spans(styled.text, limit, lambda text: len(encode(text)[0])))
            layouts[at] = styled, dict(enumerate(cuts, len(chunks)))
            for text in (styled.text[start:end] for start, end in cuts):
                tokens, spans = encode(text)
                chunks.append(Chunk(text, tokens, spans, source.task, not record.questions, swaps))
        if source.task == "continuation":
            return []
        examples = (self._labelled(asked, chunks, layouts, rng) for asked in record.questions)
        return [example._replace(labelled=True) for example in examples if example]

    def _labelled(
        self,
        asked: Labelled,
        chunks: Sequence[Chunk],
        layouts: dict[int, tuple[Restyled, dict[int, Span]]],
        rng: Random,
    ) -> Example | None:
        """None if a cut runs through the answer."""
        support = [chunk for passage in asked.support for chunk in layouts[passage][1]]
        if asked.holder is None:
            answer = self.prompts.answer(asked.answer)
            return self._ask(asked.question, answer, support, rng) if support else None
        styled, cuts = layouts[asked.holder]
        start, end = styled.locate(asked.span)
        for at, (first, last) in cuts.items():
            if first <= start and end <= last:
                gold = list(dict.fromkeys([at, *support]))
                span = (start - first, end - first)
                return self._example(asked.question, chunks[at], gold, span, rng)
        return None

    def _example(
        self, question: str, chunk: Chunk, gold: list[int], span: Span, rng: Random
    ) -> Example | None:
        """The answer is the chunk's own tokens, which is all that span decoding can produce."""
        start, end = span
        if article := _ARTICLE.match(chunk.text, start, end):  # labels are inconsistent about it
            start = article.end()
        inside = [at for at, (a, b) in enumerate(chunk.spans) if a < end and b > start]
        if not inside:
            return None
        quoted = slice(inside[0], inside[-1] + 1)
        example = self._ask(question, chunk.tokens[quoted], gold, rng)
        return example._replace(quoted=quoted) if example else None

    def _ask(
        self, question: str, answer: list[int], gold: list[int], rng: Random
    ) -> Example | None:
        question = question.strip()
        if rng.random() < self._config.casual:
            question = question.lower().rstrip("? ")
        prompt = self.prompts.question(question)
        if not 0 < len(prompt) < self._config.question_tokens:
            return None
        return Example(prompt, [*answer, self.end], terms(question), gold)
