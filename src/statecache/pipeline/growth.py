"""An answer as it is being written, turned into pieces that are never taken back."""

from collections.abc import Callable


class Growth:
    def __init__(self, stop: str, give: Callable[[str], None] | None) -> None:
        self._stop, self._give, self._given = stop, give, ""

    def grow(self, so_far: str) -> None:
        """Holds back what may be the first bytes of a character, or the beginning of `stop`."""
        so_far = so_far.rstrip("\ufffd")
        begun = (n for n in range(len(self._stop) - 1, 0, -1) if so_far.endswith(self._stop[:n]))
        self.finish(so_far[: len(so_far) - next(begun, 0)].rstrip())

    def finish(self, text: str) -> None:
        if self._give and len(text) > len(self._given) and text.startswith(self._given):
            self._give(text.removeprefix(self._given))
            self._given = text
