"""PPTX: one document whose pages are the slides, each under its title and with its notes."""

import io
from collections import Counter
from collections.abc import Iterator
from typing import Any, BinaryIO
from zipfile import ZipFile

import pptx
from pptx.enum.shapes import PP_PLACEHOLDER
from pptx.shapes.group import GroupShape

from statecache.corpus.contents import Contents, Document, Options, Problem, Unreadable, parsing_as
from statecache.corpus.formats.typeset import (
    flattened,
    list_marker,
    repeated,
    styled,
    table_row,
)
from statecache.corpus.unpack import (
    OLE_SIGNATURE,
    Element,
    markup_parts,
    open_zip,
    parse_xml,
    repacked,
)

_NUMBERING = {"alphaLc": "a", "alphaUc": "A", "romanLc": "i", "romanUc": "I"}
_MARGINAL = (PP_PLACEHOLDER.FOOTER, PP_PLACEHOLDER.SLIDE_NUMBER, PP_PLACEHOLDER.DATE)


def read_pptx(stream: BinaryIO, options: Options) -> Contents:
    if stream.read(len(OLE_SIGNATURE)) == OLE_SIGNATURE:
        raise Unreadable("it is locked with a password, or is an old .ppt; save it as plain PPTX")
    with parsing_as("PPTX"):
        archive = open_zip(stream)
        deck = pptx.Presentation(io.BytesIO(repacked(archive, markup_parts(archive), {})))
        pages = ["\n\n".join(filter(None, _slide(slide, archive))) for slide in deck.slides]
    if any(pages):
        yield Document(flattened("\f".join(pages)), paged=True)
    elif any(name.startswith("ppt/media/") for name in archive.namelist()):
        yield Problem("it holds pictures but no text; read them with OCR")


def _slide(slide: Any, archive: ZipFile) -> Iterator[str]:
    if slide.element.get("show") in ("0", "false"):
        return
    if (title := slide.shapes.title) is not None and (text := _text(title.element)):
        yield "# " + " ".join(text.split())
    for shape in slide.shapes:
        if shape != title:
            yield from _shape(shape)
    for relation in slide.part.rels.values():
        if relation.reltype.endswith("/diagramData"):  # SmartArt
            yield _text(parse_xml(archive, relation.target_part.partname.lstrip("/")))
    notes = slide.notes_slide.notes_placeholder if slide.has_notes_slide else None
    if notes is not None and (text := _text(notes.element)):
        yield f"Notes: {text}"


def _shape(shape: Any) -> Iterator[str]:
    if isinstance(shape, GroupShape):
        yield from (text for inner in shape.shapes for text in _shape(inner))
    elif getattr(shape, "has_table", False):
        yield "\n".join(filter(None, map(table_row, _table(shape.element))))
    elif getattr(shape, "has_chart", False):
        yield from _chart(shape.chart.element)
    elif not (shape.is_placeholder and shape.placeholder_format.type in _MARGINAL):
        yield _text(shape.element)


def _table(frame: Element) -> list[list[str]]:
    rows: list[list[str]] = []
    for cells in frame.iter("{*}tr"):
        row: list[str] = []
        for at, cell in enumerate(cells.iterfind("{*}tc")):
            if cell.hMerge or cell.vMerge:
                row.append(repeated(row[-1] if cell.hMerge else rows[-1][at]))
            else:
                row.append(" ".join(_text(cell).split()))
        rows.append(row)
    return rows


def _chart(chart: Element) -> Iterator[str]:
    """Its titles, and a table with a column for each series."""
    yield _text(chart)
    for plot in dict.fromkeys(series.getparent() for series in chart.iter("{*}ser")):
        names, columns = [""], [_points(plot.find("{*}ser"), "cat")]
        for series in plot.iterfind("{*}ser"):
            names.append(series.findtext("{*}tx//{*}v", ""))
            columns.append(_points(series, "val"))
        rows = ([column.get(at, "") for column in columns] for at in columns[0])
        yield "\n".join(map(table_row, [names, *rows]))


def _points(series: Element, axis: str) -> dict[str, str]:
    points = series.iterfind(f"{{*}}{axis}//{{*}}pt")
    return {point.get("idx"): point.findtext("{*}v", "") for point in points}


def _text(shape: Element) -> str:
    """python-pptx gives neither the numbers of a list nor what is raised or struck."""
    lines, counts = [], Counter[int]()
    for paragraph in shape.iter("{*}p"):
        if not (text := "".join(map(_run, paragraph)).strip()):
            continue
        style = paragraph.find("{*}pPr")
        level = 0 if style is None else int(style.get("lvl", 0))
        numbering = paragraph.find("{*}pPr/{*}buAutoNum")
        counts = Counter(
            {at: n for at, n in counts.items() if at < level + (numbering is not None)}
        )
        if numbering is not None:
            first = _NUMBERING.get(numbering.get("type", "")[:7], "1")
            text = f"{list_marker(int(numbering.get('startAt', 1)) + counts[level], first)} {text}"
            counts[level] += 1
        lines.append(text)
    return "\n\n".join(lines)


def _run(run: Element) -> str:
    text, style = run.findtext("{*}t", "\n" * run.tag.endswith("}br")), run.find("{*}rPr")
    if style is None:
        return text
    shift = float(style.get("baseline", "0").rstrip("%"))
    return styled(text, shift, is_struck=style.get("strike", "noStrike") != "noStrike")
