"""What a command would print on stderr, gathered for one request."""

from statecache.progress import Reporter

MOST_WARNINGS, MOST_WARNING_CHARS = 8, 400  # they travel in a header


class Warnings(Reporter):
    def __init__(self) -> None:
        self.messages: list[str] = []

    def warn(self, message: str) -> None:
        message = message[:MOST_WARNING_CHARS]
        if len(self.messages) < MOST_WARNINGS and message not in self.messages:
            self.messages.append(message)
