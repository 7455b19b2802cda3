"""Refuse HTML that would take quadratic time: each tag costs the parser as much as it is deep."""

import re
from collections import Counter

from statecache.corpus.contents import Unreadable

MAX_DEPTH = 20_000
MAX_MEAN_DEPTH = 1_000  # beyond the cost of reaching MAX_DEPTH once

_TAG = re.compile(r"<(/?)([a-zA-Z][^\s/<>]{0,50}+)(?:[^<>]*+(?<=(/))>)?")
_VOID = "area base br col embed hr img input link meta param source track wbr"
_UNNESTED = "a dd dt li option p td th tr"  # the next of its kind closes it
_CONTAINERS = "dl ol select table ul"
_BLOCKS = f"""{_CONTAINERS} article aside blockquote body center dd details div dt fieldset figure
    footer form h1 h2 h3 h4 h5 h6 head header li main math nav p pre script section style svg tbody
    td textarea th thead tr"""
_LOOK_BACK = 8


def require_shallow(markup: str) -> None:
    """Follows the parser's stack of open elements, roughly."""
    if markup.count("<") <= MAX_DEPTH:
        return
    void, unnested, containers, blocks = (
        set(names.split()) for names in (_VOID, _UNNESTED, _CONTAINERS, _BLOCKS)
    )
    stack: list[str] = []
    counts = Counter[str]()
    allowance = MAX_DEPTH**2

    def is_near(name: str, barriers: set[str]) -> bool:
        found = (it for it in stack[: -_LOOK_BACK - 1 : -1] if it == name or it in barriers)
        return next(found, None) == name

    for tag in _TAG.finditer(markup):
        is_end, name = tag[1], tag[2].lower()
        if is_end:
            closes = counts[name] and (name in blocks or is_near(name, blocks))
        else:
            closes = counts[name] and name in unnested and is_near(name, containers)
        while closes:
            counts[closed := stack.pop()] -= 1
            closes = closed != name
        if not (is_end or name in void or (tag[3] and (counts["svg"] or counts["math"]))):
            stack.append(name)
            counts[name] += 1
        allowance += MAX_MEAN_DEPTH - len(stack)
        if len(stack) > MAX_DEPTH or allowance < 0:
            raise Unreadable(
                f"its elements nest over the limit of {MAX_DEPTH:,} deep, or {MAX_MEAN_DEPTH:,} "
                "on average; close them"
            )
