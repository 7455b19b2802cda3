"""A Jupyter notebook: each cell is a document, with the text that it printed."""

import json
import re
from typing import Any, BinaryIO

from statecache.corpus.contents import Contents, Document, Options, parsing_as
from statecache.corpus.decoding import COLOUR_CODE, as_text
from statecache.corpus.formats.typeset import fenced
from statecache.corpus.formats.webpage import parse, visible_text
from statecache.corpus.outline import TITLE_SEPARATOR, clean_title, outline
from statecache.files import digest

_EMBEDDED = re.compile(r"data:[\w/+.-]{1,80};base64,[\w+/=]*")


def read_notebook(stream: BinaryIO, options: Options) -> Contents:
    source = as_text(stream.read(), options.encoding).read()
    headings: dict[int, str] = {}  # by level, those that the next cell stands under
    with parsing_as("a notebook of format 4"):
        for number, cell in enumerate(json.loads(source)["cells"] if source.strip() else (), 1):
            text = _text(cell)
            own = outline(text, "markdown").headings if cell["cell_type"] == "markdown" else []
            above = [title for level, title in headings.items() if not own or level < own[0].level]
            fields = {"cell": number} | ({"title": TITLE_SEPARATOR.join(above)} if above else {})
            yield Document(text, digest(cell.get("id") or text), number, json.dumps(fields))
            for heading in own:
                headings = {level: it for level, it in headings.items() if level < heading.level}
                headings[heading.level] = clean_title(heading.title)


def _text(cell: Any) -> str:
    text = "".join(cell["source"]).rstrip()
    if cell["cell_type"] == "code":
        outputs = map(_output, cell.get("outputs", ()))
        text = "\n\n".join(filter(None, [text and fenced(text), *outputs]))
    text = _EMBEDDED.sub("", re.sub(COLOUR_CODE, "", text)).replace("\r\n", "\n")
    return text.encode(errors="replace").decode()  # JSON can spell a lone surrogate


def _output(output: Any) -> str:
    if output["output_type"] == "error":
        return f"{output['ename']}: {output['evalue']}"
    data = output.get("data", {})
    if "text/markdown" in data:
        return "".join(data["text/markdown"]).strip()
    if "text/html" in data:
        return visible_text(parse("".join(data["text/html"]), xhtml=False))
    if any(kind.startswith("image/") for kind in data):  # its text is such as <Figure size ...>
        return ""
    printed = "".join(output.get("text") or data.get("text/plain", "")).rstrip()
    return printed and fenced(printed)
