"""A chunk as a reader points into it: sentences, list items, rows, and code with its lead-in."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from statecache.compose.pointer import Regions
from statecache.corpus.chunker import Span, sentence_spans
from statecache.corpus.outline import TITLE_SEPARATOR, has_open_fence, outline
from statecache.model.tokenizer import Prompts
from statecache.store.chunks import Chunk

MAX_WORDS = 80  # a longer run with no full stop, such as a listing, is taken line by line
MIN_WORDS, MIN_CHARS = 3, 30  # a piece with fewer of both cannot stand alone
# A check reads the start and the end of a long sentence, after the end of what leads up to it.
CHECKED_FIRST, CHECKED_LAST, CHECKED_LEAD_CHARS = 44, 20, 50

_NO_SENTENCE = re.compile(r"#{1,6} .*|(?:([=~^*#-])\1{2,}\n)?.+\n([=~^*#-])\2{2,}|\|[-|: ]+")
_ORDINAL = r"(?:\d{1,3}|[a-z#]|[ivx]{2,4})"
_ENUMERATOR = re.compile(rf"^([ \t]*)({_ORDINAL}[.)]|\({_ORDINAL}\))(?=[ \t])", re.M)
_ITEM = r"[-*+•] "
_BULLET = rf"(?:{_ITEM}|\|)"
_LEAD_IN = re.compile(r":[*_]*\Z|\b[Tt]he following\b")
_LIST = re.compile(rf"^[ \t]*{_BULLET}.*(?:\n\s*?{_BULLET}.*|\n\s*?[ \t]\S.*|\n\S.*)*", re.M)
_LINE = re.compile(r"\S(?:.*\S)?")


class ListBounds(NamedTuple):
    """The numbers of a list's or a table's sentences."""

    first: int
    last: int
    is_led: bool  # the first is its lead-in or its header, and no item


class Sentences(NamedTuple):
    spans: list[Span]  # in the chunk's text
    lists: list[ListBounds]
    tokens: list[int]  # of all that the model read, with the heading and the separator
    places: NDArray[np.int64]  # (tokens, 2): each one's span in the text; negative before it
    owners: NDArray[np.int64]  # (tokens,): 1 + the number of its sentence, or 0

    def list_around(self, number: int) -> ListBounds | None:
        """The list or the table that a sentence is in, or leads in to."""
        return next((it for it in self.lists if it.first <= number <= it.last), None)


class _Piece(NamedTuple):
    start: int
    end: int
    is_code: bool = False


def sentences_of(chunk: Chunk, prompts: Prompts) -> Sentences:
    tokens, offsets = prompts.tokenizer.encode_with_spans(chunk.full_text)
    places = np.array(offsets + [(0, 0)] * len(prompts.separator), np.int64) - len(chunk.lead)
    spans, owners = split(chunk.text), np.zeros(len(places), np.int64)
    for number, (start, end) in enumerate(spans, 1):
        owners[(places[:, 1] > start) & (places[:, 0] < end)] = number
    return Sentences(spans, lists_in(chunk.text, spans), tokens + prompts.separator, places, owners)


def regions_of(
    pool: Sequence[Sentences], relevance: Sequence[float], prefix_tokens: int
) -> tuple[Regions, NDArray[np.int64]]:
    """The pointer's regions, and that of each token of the prefix and the chunks, in this order.

    Each chunk has one for its heading, and then one for each sentence.
    """
    sizes = [1 + len(each.spans) for each in pool]
    firsts = np.cumsum([1, *sizes])
    of_chunks = (first + each.owners for first, each in zip(firsts, pool, strict=False))
    owners = np.concatenate([np.zeros(prefix_tokens, np.int64), *of_chunks])
    chunk = np.repeat(np.arange(-1, len(pool)), [1, *sizes])
    can_answer = np.ones(len(chunk), bool)
    can_answer[[0, *firsts[:-1]]] = False
    log_relevance = np.log([*relevance, max(relevance)]) - np.log(max(relevance))
    tokens = np.bincount(owners, minlength=len(chunk)).clip(1).astype(np.float32)
    return Regions(chunk, log_relevance[chunk].astype(np.float32), tokens, can_answer), owners


def lead_up(chunk: Chunk, sentences: Sentences, number: int) -> tuple[str, str]:
    """A sentence's innermost heading, and its list's lead-in or table's header, or else ""."""
    heading = (chunk.heading or "").split(TITLE_SEPARATOR)[-1]
    listed = sentences.list_around(number)
    if listed and listed.is_led and listed.first < number:
        return heading, chunk.text[slice(*sentences.spans[listed.first])]
    return heading, ""


def quotation(chunk: Chunk, sentences: Sentences, number: int, prompts: Prompts) -> list[int]:
    """What follows the question when a sentence is checked. It ends as the question does."""
    heading, lead_in = lead_up(chunk, sentences, number)
    parts = [part[-CHECKED_LEAD_CHARS:] for part in (heading, lead_in.rstrip(":")) if part]
    line = ": ".join([*parts, chunk.text[slice(*sentences.spans[number])]])
    tokens = prompts.tokenizer.encode("\n" + " ".join(line.split()))
    return tokens[:CHECKED_FIRST] + tokens[CHECKED_FIRST:][-CHECKED_LAST:] + prompts.cue


def lists_in(text: str, spans: Sequence[Span]) -> list[ListBounds]:
    lists = []
    for found in _LIST.finditer(_bulleted(text)):
        if inside := [n for n, (a, b) in enumerate(spans) if a < found.end() and b > found.start()]:
            first, is_table = inside[0], found[0].lstrip().startswith("|")
            before = text[slice(*spans[first - 1])] if first and not is_table else ""
            has_lead_in = bool(_LEAD_IN.search(before))
            lists.append(ListBounds(first - has_lead_in, inside[-1], is_table or has_lead_in))
    return lists


def goes_on(quoted: str, following: str) -> bool:
    """Whether the list or the code block that ends a chunk goes on in the next."""
    if quoted.endswith(":") or (has_open_fence(quoted) and not quoted.endswith("```")):
        return True
    item = _ENUMERATOR.search(following)  # the cut may lie inside an item
    is_later = item and item[2].strip("().") not in ("1", "a", "i", "#")
    is_next = re.match(_ITEM, _bulleted(following))
    return bool(_LIST.search(_bulleted(quoted)) and (is_later or is_next))


def split(text: str) -> list[Span]:
    """At least one span. Headings are in none, unless there is nothing else."""
    text = _bulleted(text)
    spans: list[Span] = []
    before: _Piece | None = None  # the last span, unless a heading has come since
    for piece in _pieces(text):
        if not piece.is_code and _NO_SENTENCE.fullmatch(text[piece.start : piece.end]):
            before = None
            continue
        if before and _belong_together(text, before, piece):
            piece = piece._replace(start=spans.pop()[0])
        spans.append((piece.start, piece.end))
        before = piece
    return spans or [(0, len(text))]


def _bulleted(text: str) -> str:
    """With a dash for each "1." or "(a)", whose full stop ends no sentence. Offsets stay."""
    return _ENUMERATOR.sub(lambda found: found[1] + "-".ljust(len(found[2])), text)


def _belong_together(text: str, before: _Piece, after: _Piece) -> bool:
    first, second = text[before.start : before.end], text[after.start : after.end]
    if before.is_code or after.is_code:
        return not before.is_code
    if first.rstrip("*_").endswith(":"):
        return len(first.split()) < MAX_WORDS // 2 and not re.match(_BULLET, second)
    if first.endswith(".") and second[0].islower():  # after "approx." or "etc."
        return text.count("\n", before.end, after.start) < 2 and len(first.split()) < MAX_WORDS // 2
    is_item = re.match(_BULLET, first) and re.match(_BULLET, second)
    return (_is_short(first) and not is_item) or (first.endswith("?") and _is_short(second))


def _is_short(piece: str) -> bool:
    return len(piece.split()) < MIN_WORDS and len(piece) < MIN_CHARS


def _pieces(text: str) -> Iterator[_Piece]:
    # Outside Markdown, a line of tildes underlines a heading.
    blocks = outline(text, "markdown" if "```" in text else "plain").blocks
    code = [
        (block.start, block.end)
        for block in blocks
        if (block.is_lined and not block.header) or text[: block.lead_end].rstrip().endswith("::")
    ]
    done = 0
    for first, last in [*code, (len(text), len(text))]:
        for start, end in sentence_spans(text[done:first]):
            piece = text[done + start : done + end]
            if len(piece.split()) > MAX_WORDS and piece[-1] not in ".!?":
                lines = _LINE.finditer(text, done + start, done + end)
                yield from (_Piece(*line.span()) for line in lines)
            else:
                yield _Piece(done + start, done + end)
        if last > first:
            yield _Piece(first, first + len(text[first:last].rstrip()), is_code=True)
        done = last
