"""OpenAI's `stop`: a message ends before the first of several strings to be complete."""

from collections.abc import Callable, Sequence

from statecache.decode.generate import TextStreamer


def cut(text: str, stops: Sequence[str]) -> str:
    """By where they end, so that no later text changes the cut."""
    found = [(at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0]
    return text[: min(found)[1]].rstrip() if found else text


class CutStream:
    """Passes on the pieces of `cut(text)`, holding back what may be the beginning of a stop."""

    def __init__(self, stops: Sequence[str], give: Callable[[str], None] | None) -> None:
        self._stops, self._growth, self._text = stops, TextStreamer("", give), ""
        self._beginnings = {stop[:n] for stop in stops for n in range(1, len(stop))}

    def add(self, piece: str) -> None:
        text = self._text = self._text + piece
        held = max((len(it) for it in self._beginnings if text.endswith(it)), default=0)
        self._growth.grow(cut(text, self._stops)[: len(text) - held])

    def finish(self, message: str) -> None:
        self._growth.finish(message)
