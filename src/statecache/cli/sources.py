"""Sources and answers, as a person reads them."""

import shutil
import textwrap
from collections.abc import Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING

from statecache.cli.terminal import one_line, safe, say, styled
from statecache.progress import counted

if TYPE_CHECKING:
    from statecache.pipeline.answer import Answer, WeighedSource
    from statecache.pipeline.search import Found, Source

CONTEXT_CHARS = 200  # of a sentence, on either side of the answer
_OPEN, _CLOSE = "\x02", "\x03"  # mark the answer through wrapping; safe text has neither


def print_found(found: "Found") -> None:
    for source, place in zip(found.sources, _places(found.sources), strict=True):
        say(f"{styled(place, bold=True)}  {styled(f'{source.score:.2f}  {source.id}', dim=True)}")
        say(_wrapped(one_line(source.text), max_lines=3))


class AnswerPrinter:
    """Prints an answer as it grows, if it is told of that, and then what it rests on."""

    def __init__(self, decoding: str) -> None:
        self._is_quotation = decoding == "span"  # whose line breaks are only the file's wrapping
        self._shown = ""

    def grow(self, text: str) -> None:
        self._show(text.rstrip("\ufffd"))  # that may be the first bytes of a character

    def _show(self, text: str) -> None:
        text = one_line(text) if self._is_quotation else safe(text)
        if text.startswith(self._shown):
            say(styled(text.removeprefix(self._shown), bold=True), end="")
            self._shown = text

    def finish(self, answer: "Answer", *, alone: bool) -> None:
        self._show(answer.answer)
        say()
        if alone or not answer.sources:
            return
        if answer.quote:
            say(_quotation(answer))
        say()
        for source, place in zip(answer.sources, _places(answer.sources), strict=True):
            weight = "" if source.weight is None else f"{source.weight:4.0%}  "
            say(f"  {weight}{_attribution(source)}{place}")
        tokens = answer.tokens
        facts = f"read {counted(tokens.read, 'token')}, spared {tokens.reused:,}; "
        facts += f"first token in {answer.timing_ms.first_token:,.0f} ms; "
        say(styled(f"\n{facts}confidence {answer.confidence:.2f}", dim=True))


def _attribution(source: "WeighedSource") -> str:
    if not (found := source.attribution):
        return ""
    return f"alone {found.leave_one_in:+6.2f}  with the rest {found.leave_one_out:+6.2f}  "


def _places(sources: Sequence["Source"]) -> list[str]:
    one_root = len({source.root for source in sources}) == 1
    return [
        safe(source.path if one_root else str(PurePath(source.root, source.path))).replace(
            "\n", r"\n"
        )
        + f":{source.line}"
        + (" (changed since: run `statecache encode`)" if source.stale else "")
        for source in sources
    ]


def _quotation(answer: "Answer") -> str:
    assert answer.quote
    quote, text = answer.quote, answer.sources[answer.quote.source].text
    before, after = text[quote.sentence_start : quote.start], text[quote.end : quote.sentence_end]
    before = before if len(before) <= CONTEXT_CHARS else "..." + before[-CONTEXT_CHARS:]
    after = after if len(after) <= CONTEXT_CHARS else after[:CONTEXT_CHARS] + "..."
    marked = f'"{one_line(before)}{_OPEN}{one_line(answer.answer)}{_CLOSE}{one_line(after)}"'
    start, _, end = styled(_OPEN, underline=True).partition(_OPEN)
    return _wrapped(marked).replace(_OPEN, start).replace(_CLOSE, end)


def _wrapped(text: str, max_lines: int | None = None) -> str:
    width = max(20, min(100, shutil.get_terminal_size().columns))
    return textwrap.fill(
        text,
        width,
        initial_indent="  ",
        subsequent_indent="  ",
        max_lines=max_lines,
        placeholder=" ...",
    )
