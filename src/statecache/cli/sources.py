"""Sources and answers, as a person reads them."""

import shutil
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from statecache.cli.terminal import (
    from_here,
    one_line,
    position,
    safe,
    safe_name,
    say,
    staleness,
    styled,
)
from statecache.config import Settings
from statecache.progress import Reporter, counted

if TYPE_CHECKING:
    from statecache.pipeline.answer import Answer, Found, Source, WeighedSource

SENTENCE_CHARS, PASSAGE_CHARS = 200, 800  # on either side of the answer
PASSAGE_LINES = 16
LOW_CONFIDENCE = 0.3
_OPEN, _CLOSE = "\x02", "\x03"  # mark the answer through wrapping; safe text has neither


def print_found(found: "Found", reporter: Reporter) -> None:
    for source, place in zip(found.sources, _places(found.sources), strict=True):
        facts = f"score {source.score:.2f}, id {source.id}"
        say(f"{styled(place, bold=True)}  {styled(facts, dim=True)}")
        say(_wrapped(one_line(source.text), max_lines=3))
    _note_stale(found.sources, reporter)


class AnswerPrinter:
    """Prints an answer as it grows, if it is told of that, and then what it rests on."""

    def __init__(self, settings: Settings, reporter: Reporter, *, passage: bool = False) -> None:
        """With `passage`, the whole chunk is shown: a "how" question's reply may lie there."""
        self._settings, self._reporter, self._passage = settings, reporter, passage
        self._is_quotation = settings.decode == "span"  # whose line breaks only wrap the file
        self._grown = self._shown = ""

    def grow(self, piece: str) -> None:
        self._grown += piece
        self._show(self._grown)

    def _show(self, text: str) -> None:
        text = one_line(text) if self._is_quotation else safe(text)
        if text.startswith(self._shown):
            say(styled(text.removeprefix(self._shown), bold=True), end="")
            self._shown = text

    def finish(self, answer: "Answer", *, alone: bool) -> None:
        self._show(answer.answer)
        say()
        confidence, least = answer.confidence, self._settings.min_confidence
        if confidence is not None and confidence < least:
            self._reporter.warn(f"found no answer with a confidence of {least:g} or more")
        if alone or confidence is None or not answer.sources:
            return
        if answer.quote:
            say(_quotation(answer, self._passage))
        elif self._passage:
            best = f"The best match: {one_line(answer.sources[0].text)}"
            say(f"\n{_wrapped(best, PASSAGE_LINES)}")
        say()
        quoted = answer.quote.source if answer.quote and len(answer.sources) > 1 else None
        for at, place in enumerate(_places(answer.sources)):
            source, mark = answer.sources[at], styled("  <- quoted", dim=True) * (at == quoted)
            weight = "" if source.weight is None else f"{source.weight:4.0%}  "
            say(f"  {weight}{_attribution(source)}{place}{mark}")
        if answer.sources[0].attribution:
            say(styled("  (what each adds to the answer's log-probability)", dim=True))
        tokens = answer.tokens
        facts = f"read {counted(tokens.read, 'token')}, spared {tokens.reused:,}; "
        facts += f"first token in {answer.timing_ms.first_token:,.0f} ms"
        if self._is_quotation or least:  # any one sentence is unlikely, right or wrong
            facts += f"; confidence {confidence:.2f}"
        say(styled(f"\n{facts}", dim=True))
        if self._is_quotation and least <= confidence < LOW_CONFIDENCE:
            self._reporter.note("The confidence is low: trust the sources more than the answer.")
        elif not self._is_quotation and tokens.generated == self._settings.max_tokens:
            self._reporter.note("The answer was cut short: raise --max-tokens for the rest.")
        _note_stale(answer.sources, self._reporter)


def _attribution(source: "WeighedSource") -> str:
    if not (found := source.attribution):
        return ""
    return f"alone {found.leave_one_in:+z6.2f}  with the rest {found.leave_one_out:+z6.2f}  "


def _places(sources: Sequence["Source"]) -> list[str]:
    one_root = len({source.root for source in sources}) == 1
    return [
        (safe_name(source.path) if one_root else from_here(source.root, source.path))
        + position(source.line, source.page)
        + (f" ({staleness(source.root, source.path)})" if source.stale else "")
        for source in sources
    ]


def _note_stale(sources: Sequence["Source"], reporter: Reporter) -> None:
    if any(source.stale for source in sources):
        reporter.note("The store is behind its files: run `statecache encode`.")


def _quotation(answer: "Answer", in_passage: bool) -> str:
    assert answer.quote
    quote, text = answer.quote, answer.sources[answer.quote.source].text
    first, last = (0, len(text)) if in_passage else (quote.sentence_start, quote.sentence_end)
    most = PASSAGE_CHARS if in_passage else SENTENCE_CHARS
    before, after = text[first : quote.start], text[quote.end : last]
    before = before if len(before) <= most else "..." + before[-most:]
    after = after if len(after) <= most else after[:most] + "..."
    marked = f'"{one_line(before)}{_OPEN}{one_line(answer.answer)}{_CLOSE}{one_line(after)}"'
    start, _, end = styled(_OPEN, bold=True, underline=True).partition(_OPEN)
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
