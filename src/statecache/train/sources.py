"""A recipe's data in memory, and random chunk-sized excerpts of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random

from statecache.corpus.chunker import Span, sentence_spans
from statecache.errors import InputError
from statecache.measure.datasets import Paragraph, read_paragraphs
from statecache.train.recipe import Source

PROSE_PIECE_CHARS = 1000  # enough to fill a chunk
CHARS_PER_TOKEN = 4.6  # a little high, as an excerpt is cut down but never extended


@dataclass(frozen=True)
class LoadedSource:
    recipe: Source
    paragraphs: list[Paragraph]  # in the files' order, so neighbours are about the same thing


@dataclass(frozen=True)
class Excerpt:
    text: str
    sentences: list[Span]
    questions: list[tuple[str, Span]]  # the labelled ones whose answers it holds


def load_source(source: Source, data: Path) -> tuple[LoadedSource, LoadedSource]:
    """The part to train on, and the tail that is held out for validation."""
    paragraphs = [
        piece
        for path in sorted(data.glob(source.files))
        for paragraph in read_paragraphs(path)
        for piece in _pieces(paragraph)
        if piece.context.strip()
    ]
    if not paragraphs:
        raise InputError(f"no text matches {source.files} in {data}: check --data and the recipe")
    kept = len(paragraphs) - int(len(paragraphs) * source.validation_share)
    return LoadedSource(source, paragraphs[:kept]), LoadedSource(source, paragraphs[kept:])


def _pieces(paragraph: Paragraph) -> Iterator[Paragraph]:
    if paragraph.qas:
        yield paragraph
        return
    piece = ""
    for line in paragraph.context.splitlines():
        piece += line + "\n\n"
        if len(piece) >= PROSE_PIECE_CHARS:
            yield Paragraph(piece, title=paragraph.title)
            piece = ""
    yield Paragraph(piece, title=paragraph.title)


def draw_excerpt(
    paragraph: Paragraph, limit: int, count_tokens: Callable[[str], int], rng: Random
) -> Excerpt:
    """Whole sentences around a random answer, in at most `limit` tokens unless one is longer."""
    context = paragraph.context
    sentences = sentence_spans(context)
    questions = [(q.question.strip(), span) for q in paragraph.qas if (span := q.span(context))]
    anchor = rng.choice(questions)[1][0] if questions else rng.randrange(len(context))
    centre = max(0, sum(start <= anchor for start, _ in sentences) - 1)

    first = last = centre
    windows = [sentences[centre : centre + 1]]
    while first > 0 or last < len(sentences) - 1:
        if last == len(sentences) - 1 or (first > 0 and rng.random() < 0.6):
            first -= 1
        else:
            last += 1
        if sentences[last][1] - sentences[first][0] > limit * CHARS_PER_TOKEN:
            break
        windows.append(sentences[first : last + 1])

    title = paragraph.title.replace("_", " ")
    heading = f"{'#' * rng.randint(1, 3)} {title}\n\n" if title and rng.random() < 0.15 else ""
    bullet = rng.choice(("\n- ", "\n* ", "\n\n")) if rng.random() < 0.1 else None
    while True:
        excerpt = _lay_out(context, windows.pop(), questions, heading, bullet)
        if not windows or count_tokens(excerpt.text) <= limit:
            return excerpt


def _lay_out(
    context: str,
    sentences: list[Span],
    questions: list[tuple[str, Span]],
    heading: str,
    bullet: str | None,
) -> Excerpt:
    """Set the sentences as they stood, or as a list, as people's notes have them."""
    text, placed, kept = heading, [], []
    previous_end = sentences[0][0]
    for start, end in sentences:
        text = (text + (bullet or context[previous_end:start])).lstrip()
        shift = len(text) - start
        placed.append((start + shift, end + shift))
        kept += [(q, (a + shift, b + shift)) for q, (a, b) in questions if start <= a and b <= end]
        text += context[start:end]
        previous_end = end
    return Excerpt(text, placed, kept)
