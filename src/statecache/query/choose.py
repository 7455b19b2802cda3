"""`choose`: the probabilities of a question's options, whatever their order (Set-LLM)."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

import msgspec
import numpy as np

from statecache.answer import check_question
from statecache.arrays import Floats, Tokens, log_softmax
from statecache.compose.sets import Arranged, Scheme, arrange
from statecache.decode.answer_generator import NOT_FINITE
from statecache.engine.chunk_encoder import ChunkEncoder
from statecache.errors import ModelError, UsageError
from statecache.model.folder import Model, find_model
from statecache.model.state import require_room
from statecache.progress import Reporter
from statecache.session import Session
from statecache.settings import Settings
from statecache.settings.overrides import Overrides
from statecache.store.location import has_store
from statecache.store.store import Store

if TYPE_CHECKING:
    from statecache.engine.nn.engine import TorchEngine

# Only torch takes a mask and positions, and rounding to fewer bits makes the order show.
ENGINE_SETTINGS = {"backend": "reference", "precision": "fp32"}
MAX_TOKENS = 16_384  # a mask takes their square
MAX_CHARS = 16 * MAX_TOKENS  # known before anything is tokenised


class ScoredOption(msgspec.Struct):
    option: str
    probability: float


class Chosen(msgspec.Struct):
    question: str
    answer: str
    options: list[ScoredOption]  # in the order given
    backend: str


class SetPrompts:
    """The passages of the context are one set, and the options another."""

    def __init__(self, model: Model, settings: Settings) -> None:
        if model.config.recurrent:
            raise UsageError(
                f"{model.name} has recurrent layers, which cannot read options as a set: give "
                "--model a transformer, such as HuggingFaceTB/SmolLM2-135M-Instruct"
            )
        self._model, self._tokenizer = model, model.tokenizer
        self._pieces = re.split(r"(\{context\}|\{options\})", settings.choice_template)
        self._scheme = Scheme(settings.mask, settings.positions)

    def answer(self, text: str) -> list[int]:
        """Ends in a newline, or an option could never be likelier than a prefix of it."""
        return self._tokenizer.encode(f" {text}\n")

    def arrange(
        self,
        question: str,
        options: Sequence[str],
        answers: Sequence[str],
        context: Sequence[str] = (),
    ) -> Arranged:
        tokenizer, (opening, *pieces) = self._tokenizer, self._pieces
        if context and "{context}" not in pieces:
            raise UsageError("the choice_template has no {context}: add it, or give no context")
        sets = {
            "{context}": tokenizer.encode_all([f"{passage}\n\n" for passage in context]),
            "{options}": tokenizer.encode_all([f"- {option}\n" for option in options]),
        }
        prompt: list[Sequence[Tokens]] = [[tokenizer.encode_opening(opening, question)]]
        prompt += (
            sets[it] if it in sets else [tokenizer.encode_frame(it, question)] for it in pieces
        )
        endings = [*map(self.answer, answers)]
        tokens = sum(len(element) for elements in prompt for element in elements)
        require_room(self._model.config, tokens + max(map(len, endings)), "shorten the text")
        if (tokens := tokens + sum(map(len, endings))) > MAX_TOKENS:
            raise UsageError(f"{tokens:,} tokens are more than {MAX_TOKENS:,}: shorten the text")
        return arrange(prompt, endings, self._scheme)


class Chooser:
    def __init__(self, encoder: ChunkEncoder) -> None:
        if encoder.settings.backend != "reference" or encoder.settings.precision == "int8":
            raise UsageError("options are weighed in torch: leave out --backend and --precision")
        if encoder.model.reader:  # its adapter knows nothing of options
            encoder = ChunkEncoder(replace(encoder.model, reader=None), encoder.settings)
        self._prompts, self._encoder = SetPrompts(encoder.model, encoder.settings), encoder

    @classmethod
    def open(cls, store: Path, overrides: Overrides, reporter: Reporter) -> "Chooser":
        """With the model that is named, or else the store's."""
        if "model" in overrides or not has_store(store):
            model = find_model(overrides.resolve().model)
        else:
            with Store.reading(store, reporter.warn) as opened:
                model = Session(opened, overrides).encoder.model
        flags = {name: value for name, value in overrides.flags.items() if value != "auto"}
        settings = overrides.with_flags(**ENGINE_SETTINGS | flags).resolve(model.settings)
        return cls(ChunkEncoder(model, settings))

    def choose(self, question: str, options: Sequence[str], context: Sequence[str] = ()) -> Chosen:
        check_choice(question, options, context)
        [logprobs] = self.in_orders(question, [options], context)
        weighed = map(ScoredOption, options, np.exp(logprobs).tolist())
        return Chosen(
            question, likeliest(options, logprobs), [*weighed], self._encoder.engine.backend
        )

    def in_orders(
        self, question: str, orders: Sequence[Sequence[str]], context: Sequence[str] = ()
    ) -> list[Floats]:
        """For each order of the options, their log-probabilities in that order."""
        prompts = [self._prompts.arrange(question, order, order, context) for order in orders]
        likelihoods = cast("TorchEngine", self._encoder.engine).likelihoods(prompts)
        if not np.isfinite(likelihoods).all():
            raise ModelError(NOT_FINITE)
        return [*map(log_softmax, likelihoods)]


def check_choice(question: str, options: Sequence[str], context: Sequence[str] = ()) -> None:
    check_question(question)
    if len(options) < 2:
        raise UsageError("there is nothing to choose between: give at least two options")
    if not all(option.strip() for option in options):
        raise UsageError("an option is empty: give it text, or leave it out")
    texts = [*options, *context]
    if sum(map(len, texts)) > MAX_CHARS:
        raise UsageError(f"the options and context are over {MAX_CHARS:,} characters: shorten them")
    if any(text.encode(errors="replace").decode() != text for text in texts):
        raise UsageError("an option or the context is not valid Unicode: give it as UTF-8")


def likeliest(options: Sequence[str], scores: Floats) -> str:
    """Ties are broken by the text, so that the order has no effect."""
    return max(zip(scores.tolist(), options, strict=True))[1]
