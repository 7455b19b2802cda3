"""Answers and their sources, laid out for a terminal."""

import re
import shutil
import sys
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from statecache.cli.terminal import (
    INLINE_CODE,
    from_here,
    one_line,
    position,
    safe,
    safe_name,
    say,
    staleness,
    styled,
    wrapped,
)
from statecache.corpus.outline import TITLE_SEPARATOR, has_open_fence
from statecache.corpus.readers import kind_of
from statecache.progress import Reporter, counted
from statecache.serve.protocol import CLOSEST, DECLINED
from statecache.settings import Settings

if TYPE_CHECKING:
    from statecache.answer import Answer, Found, MatchedSource, Quote, Source, WeightedSource

PREVIEW_LINES = 4
CONTEXT_LINES = 8  # of its passage, on either side of the answer
SHORT_WORDS = 12  # a longer answer is not printed again in its passage
LOW_CONFIDENCE = 0.3
INDENT = "    "
_OPEN, _CLOSE = "\x02", "\x03"  # mark the answer through wrapping; safe text has neither
_MARKED = re.compile(f"{_OPEN}(.*?){_CLOSE}")

# Prose is wrapped anew, and what may be code keeps its lines. These tell the two apart.
WRAPPED_CHARS = 40  # a line that is shorter was ended on purpose
_FENCE = re.compile(r"\s*(```|~~~)")
_NOT_PROSE = re.compile(r"$|\s|[#>|$%]|[-*+•]\s|\w{1,2}[.)]\s|[-=~]{3}")  # at a line's start
_SIGNS_OF_CODE = re.compile(r"\s--?[a-zA-Z]|[=|\\{}\t]|&&|\$[A-Za-z(]|[^\s.!?] {3}")
_SENTENCE_END = re.compile(r"""[^\s.][.!?:]["'”’)*_]*\s*$|\w[.!?] +[A-Z][^\n]*$|[。！？]""")  # noqa: RUF001


def print_found(found: "Found", reporter: Reporter) -> None:
    for source, place in zip(found.sources, _places(found.sources), strict=True):
        facts = f"score {source.score:.2f}, id {source.id}"
        gap = "" if source is found.sources[0] else "\n"
        say(f"{gap}{styled(place, bold=True)}  {styled(facts, dim=True)}")
        _print_lines(_excerpt(source))
    _note_stale(found.sources, reporter)


class AnswerPrinter:
    """Prints an answer, piece by piece if `grow` is called, and then its sources."""

    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        self._settings, self._reporter = settings, reporter
        self._is_quotation = settings.decode != "free"
        self._grown = self._shown = ""

    def grow(self, piece: str) -> None:
        self._grown += piece
        # Only its passage will tell whether a quotation's line break is more than wrapping.
        text = self._grown.partition("\n")[0].rstrip() if self._is_quotation else self._grown
        self._show(_shown(text))

    def _show(self, text: str) -> None:
        if text.startswith(self._shown):
            say(styled(text.removeprefix(self._shown), bold=True), end="")
            self._shown = text

    def finish(self, answer: "Answer", *, alone: bool) -> None:
        why = answer.reason or DECLINED
        if alone and answer.declined:
            say()
            self._reporter.warn(why[0].lower() + why[1:-1])
            return
        if answer.declined:
            say(styled(why, bold=True) + " The closest passages:" * bool(answer.sources))
        else:
            self._print_answer(answer, fitted=sys.stdout.isatty() and not alone)
        if alone and answer.quote and answer.sources[answer.quote.source].stale:
            self._reporter.warn("the quoted file has changed since: run `statecache encode`")
        if alone and answer.continuation:
            self._reporter.warn(f"the answer goes on at {_places([answer.continuation])[0]}")
        if answer.sources and not alone:
            _print_continuation(answer)
            self.print_sources(answer)

    def finish_turn(self, answer: "Answer") -> None:
        """In a chat: the answer and its place. The rest is shown on request."""
        if answer.declined:
            say(styled(answer.reason or DECLINED, bold=True))
        else:
            self._print_answer(answer, fitted=sys.stdout.isatty())
            _print_continuation(answer)
        if answer.sources:
            place = _places(answer.sources)[answer.quote.source if answer.quote else 0]
            say(styled(f"  {'From' if answer.quote else 'Closest:'} {place}", dim=True))
        say()

    def print_sources(self, answer: "Answer") -> None:
        if answer.declined:
            _print_closest(answer.sources)
        else:
            _print_evidence(answer)
        self._print_facts(answer)
        _note_stale(answer.sources, self._reporter)

    def _print_answer(self, answer: "Answer", fitted: bool) -> None:
        text = _shown(_in_its_lines(answer) if self._is_quotation else answer.answer)
        if fitted and not self._shown and "\n" not in text and not _is_in_code(answer):
            text = "\n".join(_laid_out(text, _width()))
        self._show(text)
        say()

    def _print_facts(self, answer: "Answer") -> None:
        tokens, confidence, threshold = (
            answer.tokens,
            answer.confidence,
            self._settings.min_confidence,
        )
        facts = [f"read {counted(tokens.read, 'token')}"]
        if tokens.checked:
            facts[0] += f" and checked {tokens.checked:,}"
        facts.append(f"{counted(tokens.reused, 'token')} from cache")
        if answer.timing_ms.first_token is not None and not answer.declined:
            facts.append(f"first token in {answer.timing_ms.first_token:,.0f} ms")
        # Any one freely written sentence is unlikely, right or wrong.
        if confidence is not None and (self._is_quotation or threshold):
            below = f", below --min-confidence {threshold:g}" * (confidence < threshold)
            facts.append(f"confidence {confidence:.2f}{below}")
        say(styled(f"\n{'; '.join(facts)}", dim=True))
        if answer.declined:
            return
        if self._is_quotation and confidence is not None and confidence < LOW_CONFIDENCE:
            self._reporter.note("The confidence is low: trust the sources more than the answer.")
        if tokens.generated >= self._settings.max_tokens:
            self._reporter.note("The answer was cut short: raise --max-tokens for the rest.")


def _print_continuation(answer: "Answer") -> None:
    if rest := answer.continuation:
        say(f"\n  It goes on at {_places([rest])[0]}")
        _print_lines(_shown(rest.text).split("\n"))


def _print_closest(sources: Sequence["Source"]) -> None:
    for source, place in zip(sources[:CLOSEST], _places(sources), strict=False):
        say(f"\n  {place}")
        _print_lines(_preview(source))


def _print_evidence(answer: "Answer") -> None:
    """The answer's passage, and where else to look. A weight would read as a certainty."""
    sources, places = answer.sources, _places(answer.sources)
    if quote := answer.quote:
        say(f"\n  From {places[quote.source]}")
        _print_lines(_passage(sources[quote.source], quote))
    else:
        say(f"\n  The answer is not a quote. The closest passage is {places[0]}")
        _print_lines(_preview(sources[0], 2 * CONTEXT_LINES))
    if sources[0].attribution:
        say(styled("\n  What each source adds to the answer's log-probability:", dim=True))
        _print_lines([_attribution(it) + place for it, place in zip(sources, places, strict=True)])
        return
    shown = places[quote.source if quote else 0]
    if places := [place for place in dict.fromkeys(places) if place != shown]:  # HTML has no lines
        more = f" ({CLOSEST} of {len(places)})" * (len(places) > CLOSEST)
        say(styled(f"\n  Other passages{more}:", dim=True))
        _print_lines(places[:CLOSEST])


def _attribution(source: "WeightedSource") -> str:
    if not (found := source.attribution):
        return ""
    return f"alone {found.leave_one_in:+z6.2f}  with the rest {found.leave_one_out:+z6.2f}  "


def _places(sources: Sequence["Source"]) -> list[str]:
    one_root = len({source.root for source in sources} - {""}) == 1
    return [
        f"what you said in turn {source.line}"
        if not source.root
        else (safe_name(source.path) if one_root else from_here(source.root, source.path))
        + position(source.line, source.page)
        + (f" ({staleness(source.root, source.path)})" if source.stale else "")
        + (f"  {one_line(source.heading)}" if source.heading else "")
        for source in sources
    ]


def _note_stale(sources: Sequence["Source"], reporter: Reporter) -> None:
    if any(source.stale for source in sources):
        reporter.note("The store is out of date: run `statecache encode`.")


def _in_its_lines(answer: "Answer") -> str:
    """Without the breaks that only wrap the file, or the indentation of the block it is from."""
    if not (quote := answer.quote):
        return answer.answer
    text = answer.sources[quote.source].text
    if not answer.answer.endswith(quoted := text[quote.start : quote.end]):
        return answer.answer
    first, *rest = _unwrapped(text)[quote.start : quote.end].split("\n")
    lines = [text[text.rfind("\n", 0, quote.start) + 1 :], *filter(str.strip, rest)]
    margin = min(len(line) - len(line.lstrip(" \t")) for line in lines)
    verdict = answer.answer.removesuffix(quoted)  # a yes or a no
    return verdict + "\n".join([first, *(line[margin:] for line in rest)])


def _is_in_code(answer: "Answer") -> bool:
    quote = answer.quote
    return bool(quote and has_open_fence(answer.sources[quote.source].text[: quote.start]))


def _passage(source: "Source", quote: "Quote") -> list[str]:
    """With the answer underlined, or named if it is long. Nothing if there is no more to it."""
    text = source.text
    before, quoted, after = text[: quote.start], text[quote.start : quote.end], text[quote.end :]
    is_long = len(quoted.split()) > SHORT_WORDS or "\n" in _unwrapped(text)[quote.start : quote.end]
    # A long answer's full stop stays, since prose is known by it.
    inner = "[the answer above]" + "." * quoted.endswith(".") if is_long else _shown(quoted)
    marked = f"{_shown(before)}{_OPEN}{inner}{_CLOSE}{_shown(after)}"
    lines = _body(marked, source.heading)
    first, last = (next(n for n, it in enumerate(lines) if mark in it) for mark in (_OPEN, _CLOSE))
    start, stop = max(0, first - CONTEXT_LINES), last + 1 + CONTEXT_LINES
    shown = "\n".join(["..."] * (start > 0) + lines[start:stop] + ["..."] * (stop < len(lines)))
    if is_long and not re.search(r"\w", re.sub(rf"(?s){_OPEN}.*{_CLOSE}|```\w*", "", shown)):
        return []
    on, _, off = styled(_OPEN, bold=True, underline=True).partition(_OPEN)
    return shown.replace(_OPEN, on).replace(_CLOSE, off).split("\n")


def _preview(source: "Source", limit: int = PREVIEW_LINES) -> list[str]:
    body = _body(_shown(source.text), source.heading)
    lines = [line for line in body if line and not _FENCE.match(line)]
    room = 2 * _width()  # a row of a table, or a text with no sentences, may be one long line
    clipped = [line if len(line) <= room else line[:room] + " ..." for line in lines[:limit]]
    return clipped + ["..."] * (len(lines) > limit)


def _excerpt(source: "MatchedSource") -> list[str]:
    """A few lines around the part that matched, with the matching words in colour."""
    text, kind = source.text, kind_of(source.path)
    edges = [0, *(edge for match in source.matches for edge in (match.start, match.end)), len(text)]
    pieces = (_shown(text[start:end]) for start, end in pairwise(edges))
    marked = "".join(f"{_OPEN}{it}{_CLOSE}" if at % 2 else it for at, it in enumerate(pieces))
    width, is_code = _width() - len(INDENT), kind and kind.markup == "code"
    lines = marked.split("\n") if is_code else _laid_out(marked, width, _OPEN + _CLOSE)

    # Its heading stands beside its place already.
    titles = {"", *_shown(source.heading or "").split(TITLE_SEPARATOR)}
    bare = [re.sub(f"[{_OPEN}{_CLOSE}]", "", line) for line in lines]
    top = next((at for at, line in enumerate(bare) if line.strip("#=-~^* ") not in titles), 0)
    body = [at for at in range(top, len(lines)) if bare[at].strip() and not _FENCE.match(bare[at])]

    start, stop = 0, PREVIEW_LINES
    if excerpt := source.excerpt:
        line_of_match = [at for at, line in enumerate(lines) for _ in range(line.count(_OPEN))]
        rows = [
            bisect_left(body, line)
            for line, match in zip(line_of_match, source.matches, strict=True)
            if excerpt.start < match.end and match.start < excerpt.end
        ]
        start = max(0, min(rows[0] - 1, len(body) - PREVIEW_LINES))
        stop = min(max(start + PREVIEW_LINES, rows[-1] + 2), start + CONTEXT_LINES)
    start, stop = start * (start > 1), stop + (stop + 1 == len(body))  # no dots for one line
    shown = [_coloured(_clipped(lines[at], 2 * width)) for at in body[start:stop]]
    return ["..."] * (start > 0) + shown + ["..."] * (stop < len(body))


def _clipped(line: str, room: int) -> str:
    """Around the stretch of it that has the most marks."""
    starts = (max(0, mark.start() - room // 4) for mark in re.finditer(_OPEN, line))
    start = max((0, *starts), key=lambda at: len({*_MARKED.findall(line, at, at + room)}))
    return "... " * (start > 0) + line[start : start + room] + " ..." * (start + room < len(line))


def _coloured(line: str) -> str:
    line = _MARKED.sub(lambda word: styled(word[1], fg="red", bold=True), line.rstrip())
    return line.replace(_OPEN, "").replace(_CLOSE, "")  # of a word that was clipped


def _body(text: str, heading: str | None) -> list[str]:
    """Its lines, but for the headings at its top, which stand beside its place already."""
    lines = _laid_out(text.strip("\n"), _width() - len(INDENT), marks=_OPEN + _CLOSE)
    titles = {"", *_shown(heading or "").split(TITLE_SEPARATOR)}
    is_repeated = (line.strip("#=- ") in titles for line in lines)
    return lines[next((at for at, repeated in enumerate(is_repeated) if not repeated), 0) :]


def _shown(text: str) -> str:
    return safe(text.replace("\r\n", "\n"))


def _print_lines(lines: Sequence[str]) -> None:
    for line in lines:
        say(line and INDENT + line)


def _width() -> int:
    return max(20, min(100, shutil.get_terminal_size().columns))


def _unwrapped(text: str) -> str:
    """With spaces for the line breaks within prose, so that every offset stays."""
    return "\n".join(line for line, _ in _logical_lines(text))


def _laid_out(text: str, width: int, marks: str = "") -> list[str]:
    """`marks` are characters that are no part of the text."""
    lines = []
    for line, is_prose in _logical_lines(text, marks):
        lines += wrapped(line, width) if is_prose else [line.rstrip()]
    return lines


def _logical_lines(text: str, marks: str = "") -> Iterator[tuple[str, bool]]:
    """Each with whether it is prose. In doubt it is not: that costs only a ragged edge."""
    lines = text.split("\n")
    bare = text.translate(dict.fromkeys(map(ord, marks))).split("\n")
    at, in_fence = 0, False
    while at < len(lines):
        end, is_fence = at + 1, bool(_FENCE.match(bare[at]))
        in_fence ^= is_fence
        may_be_prose = not (in_fence or is_fence or _NOT_PROSE.match(bare[at]))
        while may_be_prose and end < len(lines) and _runs_on(bare[end - 1], bare[end]):
            end += 1
        words = INLINE_CODE.sub("code", "\n".join(bare[at:end]))
        if may_be_prose and _SENTENCE_END.search(words) and not _SIGNS_OF_CODE.search(words):
            yield " ".join(lines[at:end]).replace("\r", " "), True
        else:
            yield from ((line, False) for line in lines[at:end])
        at = end


def _runs_on(line: str, following: str) -> bool:
    is_full = len(line) >= WRAPPED_CHARS and not line.rstrip().endswith(":")
    return is_full and not (_NOT_PROSE.match(following) or _FENCE.match(following))
