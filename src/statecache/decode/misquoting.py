"""Guards against a short answer that is quoted exactly, and yet is not what its passage says."""

import re

from statecache.corpus.chunker import Span
from statecache.corpus.outline import outline

_FORBIDS = r"prohibit\w*|forbid\w*|disallow\w*|banned"
NEGATION = re.compile(
    r"n['’]t\b|\b(?:no|not|never|none|nor|cannot|avoid|except|unless|without|exclu\w*"  # noqa: RUF001
    rf"|unsupported|unacceptable|ineligible|deprecated|wrong|bad|{_FORBIDS})\b",
    re.IGNORECASE,
)
_FORBIDDING = re.compile(rf"\b(?:{_FORBIDS})\b", re.IGNORECASE)
# A negation in these does not reach the span, which is marked by a NUL.
_ASIDE = re.compile(r"\b(?:if|unless)\b[^,.:\0]*(?:[,.:]|\Z)|\([^()\0]*\)", re.IGNORECASE)
_CLAUSE_END = re.compile(r"[;|]|, but\b")

_WANTS_COMMAND = re.compile(r"\b(?:commands?|run|how (?:to|do|can))\b", re.IGNORECASE)
_INLINE_CODE = re.compile(r"(?<!`)(``?)(?!`)([^`]+)\1")
_COMMAND = re.compile(r"(?:\$ )?(\S(?:.*\\\r?\n)*(?:.*\S)?)")  # with the lines that continue it


def loses_negation(question: str, lead_in: str, text: str, sentence: Span, span: Span) -> bool:
    """Whether a span, without the rest of its sentence, would answer the opposite question.

    "Dogs" must not answer "What may I bring?" from "You may not bring dogs".
    """
    before, after = text[sentence[0] : span[0]], text[span[1] : sentence[1]]
    clause = f"{_CLAUSE_END.split(before)[-1]}\0{_CLAUSE_END.split(after)[0]}"
    return _negates(question) != (_negates(lead_in) or _negates(clause))


def contradicts(says_yes: bool, question: str, lead_in: str, sentence: str) -> bool:
    """Whether a verdict goes against the wording, in the two ways that a reader often errs.

    It takes an item of "You may not:" for allowed, and says no to "Is it forbidden?" when it is.
    """
    if _FORBIDDING.search(question):
        return says_yes != (_negates(lead_in) or _negates(sentence))
    return says_yes and _negates(lead_in) and not _negates(question)


def whole_command(question: str, text: str, span: Span) -> Span:
    """The command that a span is part of, if the span begins it or a command is asked for."""
    (start, end), is_wanted = span, bool(_WANTS_COMMAND.search(question))
    commands = [(found.span(), found.span(2)) for found in _INLINE_CODE.finditer(text)]
    for block in outline(text, "markdown").blocks:
        if not block.header and (block.is_lined or is_wanted):  # or it may be indented prose
            lines = _COMMAND.finditer(text, block.start, block.end)
            commands += [(found.span(), found.span(1)) for found in lines]
    for (first, last), command in commands:
        if first <= start < end <= last and (is_wanted or start <= command[0]):
            return command
    return span


def _negates(text: str) -> bool:
    return bool(NEGATION.search(_ASIDE.sub("", text)))
