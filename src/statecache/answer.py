"""A question, and what `query` and `search` return: the fields of their JSON.

Nothing here is slow to import, as a client of the server needs no more.
"""

from typing import Any

import msgspec

from statecache.errors import UsageError

MAX_QUESTION_CHARS = 8000
MAX_HISTORY_TURNS, MAX_HISTORY_CHARS = 10_000, 2**20
RECENT_TURNS = 8  # a follow-up may lean on these. Of older ones, only what the user said counts.
CONVERSATION = "conversation"  # the `path` of a source that is a turn, whose `root` is empty

# Reasons to decline, other than low confidence.
FOREIGN_PASSAGE = "The model reads only English, and the best passage is in another language."
FOREIGN_QUESTION = "The model reads only English, and the question is in another language."
SMALL_TALK = "Ask whenever you have a question about the documents."


def check_question(question: object) -> None:
    if not isinstance(question, str):
        raise UsageError(f"the question is of type {type(question).__name__}: give one string")
    if not question.strip():
        raise UsageError("the question is empty: ask something")
    if len(question) > MAX_QUESTION_CHARS:
        raise UsageError(
            f"the question has {len(question):,} characters, and the limit is "
            f"{MAX_QUESTION_CHARS:,}: put long text in a file and encode it"
        )
    if question.encode(errors="replace").decode() != question:
        raise UsageError("the question is not valid UTF-8: check the terminal's encoding")


class Turn(msgspec.Struct, frozen=True):
    """Of a conversation: what the user wrote, which need not be a question, and the reply."""

    question: str
    answer: str = ""


def as_history(turns: object) -> list[Turn]:
    """From dicts, or from objects with those attributes, such as earlier `Answer`s."""
    try:
        history = msgspec.convert(() if turns is None else turns, list[Turn], from_attributes=True)
    except msgspec.ValidationError as error:
        reason = str(error).replace("`", "")
        raise UsageError(
            f'the history is malformed ({reason}): give a list of {{"question", "answer"}}'
        ) from error
    text = "".join(turn.question + turn.answer for turn in history)
    if len(history) > MAX_HISTORY_TURNS or len(text) > MAX_HISTORY_CHARS:
        raise UsageError(
            f"a history may have {MAX_HISTORY_TURNS:,} turns and {MAX_HISTORY_CHARS:,} characters: "
            "leave out the oldest"
        )
    if text.encode(errors="replace").decode() != text:
        raise UsageError("the history is not valid Unicode: correct it")
    return history


class Source(msgspec.Struct):
    id: str
    root: str
    path: str
    line: int | None
    page: int | None
    heading: str | None
    metadata: dict[str, Any] | None
    score: float | None
    text: str
    cached: bool
    stale: bool


class Span(msgspec.Struct):
    """Characters of a source's text."""

    start: int
    end: int


class MatchedSource(Source):
    matches: list[Span]  # the question's words
    excerpt: Span | None  # the part that has the most of them


class Found(msgspec.Struct):
    """The result of `search`. Its sources are best first."""

    question: str
    sources: list[MatchedSource]


class Quote(msgspec.Struct):
    """`start` and `end` index the characters of that source's text."""

    source: int
    start: int
    end: int
    sentence_start: int
    sentence_end: int


class Attribution(msgspec.Struct):
    """What one chunk adds to the answer's log-probability: to no context, and to the others."""

    leave_one_in: float
    leave_one_out: float


class WeightedSource(Source):
    weight: float | None
    attribution: Attribution | msgspec.UnsetType | None = msgspec.UNSET  # only if it is asked for


class TokenCounts(msgspec.Struct):
    reused: int  # from cache
    read: int  # what it read before answering
    generated: int
    checked: int  # of the sentences that a reader read again, to choose among them


class Timing(msgspec.Struct):
    """Milliseconds. `first_token` and `total` count from the end of `startup`."""

    startup: float
    retrieve: float = 0.0
    load: float = 0.0
    compose: float = 0.0
    first_token: float | None = None
    total: float = 0.0


class Trace(msgspec.Struct):
    prefix_tokens: list[int]
    chunk_tokens: list[list[int]]  # in composition order
    prompt_tokens: list[int]
    first_logprobs: list[tuple[int, float]]


class Answer(msgspec.Struct, omit_defaults=True):
    """The result of `query`. docs/asking.md explains its fields."""

    question: str
    answer: str
    declined: bool
    confidence: float | None
    quote: Quote | None
    compose: str
    backend: str
    sources: list[WeightedSource]
    tokens: TokenCounts
    timing_ms: Timing
    trace: Trace | None = None
    reason: str | None = None  # for declining, unless that was for low confidence
    continuation: Source | None = None  # the next chunk, if the quoted list or code goes on there
