"""What the server and `query --server` agree on, beside the commands' own JSON."""

from statecache import errors
from statecache.answer import FOREIGN_PASSAGE, FOREIGN_QUESTION, SMALL_TALK
from statecache.progress import Reporter
from statecache.settings import ENVIRONMENT_PREFIX, QUESTION_SETTINGS

TOKEN_VARIABLE = f"{ENVIRONMENT_PREFIX}TOKEN"
WARNINGS_HEADER = "Statecache-Warnings"  # a JSON list of what the command would have printed
STORE_HEADER = "Statecache-Store"  # its resolved path, as a JSON string

# A request may set these. A reranker is a model, which a request cannot name.
REQUEST_SETTINGS = tuple(name for name in QUESTION_SETTINGS if name != "reranker")
SEARCH_SETTINGS = ("k", "retriever", "path", "exclude", "candidates")
REQUEST_LIMITS = {"k": 128, "candidates": 256, "max_tokens": 1024, "beam": 32}

# The errors that a command could raise too, and their statuses.
STATUSES: dict[type[errors.StatecacheError], int] = {
    errors.UsageError: 400,
    errors.InputError: 400,
    errors.MissError: 409,
    errors.IncompatibleError: 409,
    errors.NoStoreError: 503,
    errors.LockedError: 503,
    errors.DamagedStoreError: 500,
    errors.DownloadError: 500,
    errors.ModelError: 500,
    errors.UnsupportedModelError: 500,
    errors.StatecacheError: 500,
}

# What a person or a model is told of a declined question, and how many of its sources are named.
DECLINED = "The documents do not seem to answer this."
NOTED = "Noted."  # in its place, if the message asked nothing
DECLINES = DECLINED, FOREIGN_PASSAGE, FOREIGN_QUESTION, SMALL_TALK, NOTED
CLOSEST = 3

MAX_WARNINGS, MAX_WARNING_CHARS = 8, 400  # they travel in a header


class Warnings(Reporter):
    """What a command would print on stderr, gathered for one request."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def warn(self, message: str) -> None:
        message = message[:MAX_WARNING_CHARS]
        if len(self.messages) < MAX_WARNINGS and message not in self.messages:
            self.messages.append(message)
