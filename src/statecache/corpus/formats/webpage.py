"""HTML: what a browser would show of a page, without its navigation."""

import json
import re
from collections.abc import Iterator
from typing import BinaryIO

from selectolax.lexbor import LexborHTMLParser, LexborNode

from statecache.corpus.contents import Contents, Document, Options, naming_damage
from statecache.corpus.decoding import markup_text
from statecache.corpus.formats.html_depth import require_shallow
from statecache.corpus.formats.html_writer import OPERATORS, Writer
from statecache.corpus.typeset import flattened

_UNSEEN_TAGS = """annotation annotation-xml audio canvas del head iframe nav noscript rp rt s script
    select strike style svg template title video"""
_UNSEEN = set(_UNSEEN_TAGS.split())
_NAVIGATION_ROLES = {"navigation", "search", "menu", "menubar", "doc-toc"}
_NOT_DISPLAYED = re.compile(
    r"display\s*:\s*none|visibility\s*:\s*hidden|decoration[\w-]*\s*:[^;]{0,40}line-through", re.I
)
_CSS_COMMENT_OR_AT_RULE = re.compile(
    r"/\*.*?(?:\*/|$)|@[^{};@]*+\{(?:[^{}]*+\{[^{}]*+\})*+", re.DOTALL
)
_SELF_CLOSED = re.compile(r"<(?!br\b)([a-z][\w:-]*+)([^<>]*+)(?<=/)>")


def read(stream: BinaryIO, options: Options) -> Contents:
    markup = markup_text(stream.read(), options.encoding)
    with naming_damage("HTML"):
        page = parse(markup, xhtml="http://www.w3.org/1999/xhtml" in markup[:2000])
        heading = page.css_first("head > title")
        title = " ".join(heading.text().split()) if heading else ""
        text = visible_text(page)
    yield Document(text, metadata=json.dumps({"title": title}) if title else None)


def parse(markup: str, *, xhtml: bool) -> LexborHTMLParser:
    if xhtml:  # to an HTML parser, <title/> or <script/> opens an element that swallows the page
        markup = _SELF_CLOSED.sub(r"<\1\2></\1>", markup)
    require_shallow(markup)
    return LexborHTMLParser(markup)


def visible_text(page: LexborHTMLParser) -> str:
    """A page whose style hides all its text has a script to show it."""
    hidden = _hidden_by_style(page)
    return _text(page, hidden) or (_text(page, set()) if hidden else "")


def _text(page: LexborHTMLParser, hidden: set[str]) -> str:
    writer = Writer()
    for node, entering in _events(page.body, hidden) if page.body else ():
        if node.is_text_node:
            writer.write(node.text_content or "")
        elif entering:
            writer.enter(node)
        else:
            writer.leave(node)
    return flattened("".join(writer.pieces))


def _hidden_by_style(page: LexborHTMLParser) -> set[str]:
    """The classes and ids, as .name and #name, that the page's own sheets hide and never show."""
    sheets = (it.text() for it in page.css("style") if it.attributes.get("media") != "print")
    source = "".join(sheets)
    hidden, shown = set(), set()
    for rule in _CSS_COMMENT_OR_AT_RULE.sub("", source).split("}"):
        selectors, _, style = rule.rpartition("{")
        if _NOT_DISPLAYED.search(style):
            hidden |= {selector.strip() for selector in selectors.split(",")}
    for rule in source.split("}"):  # a tab or a fold is shown by another rule
        selectors, _, style = rule.rpartition("{")
        if re.search("display|visibility", style) and not _NOT_DISPLAYED.search(style):
            shown |= {*re.findall(r"[.#][\w-]+", selectors)}
    return hidden - shown


def _names(element: LexborNode) -> list[str]:
    classes = (element.attributes.get("class") or "").split()
    return [f"#{element.id}", *(f".{name}" for name in classes)]


def _events(root: LexborNode, hidden: set[str]) -> Iterator[tuple[LexborNode, bool]]:
    """Text, and each element on entering and leaving it. Unclosed tags nest too deep to recurse."""
    pending = [(root, True)]
    while pending:
        node, entering = pending.pop()
        if not entering or node.is_text_node:
            yield node, entering
        elif node is root or (node.is_element_node and _is_content(node, hidden)):
            yield node, True
            pending.append((node, False))
            if node.tag not in OPERATORS:  # written whole
                pending += [(child, True) for child in node.iter(include_text=True)][::-1]


def _is_content(element: LexborNode, hidden: set[str]) -> bool:
    attributes = element.attributes
    return not (
        element.tag in _UNSEEN
        or attributes.get("role") in _NAVIGATION_ROLES
        or ("hreflang" in attributes and _is_whole_item(element))  # a menu of translations
        or attributes.get("hidden", "until-found") != "until-found"
        or _NOT_DISPLAYED.search(attributes.get("style") or "")
        or (hidden and not hidden.isdisjoint(_names(element)))
    )


def _is_whole_item(link: LexborNode) -> bool:
    return link.parent is not None and link.parent.tag == "li" and not (link.prev or link.next)
