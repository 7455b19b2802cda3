"""Failures that a user can mend. A message says what failed, where, and what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    USAGE = 2
    SOME_INPUT_BAD = 3
    WORK_LEFT = 4
    DAMAGED = 5
    INCOMPATIBLE = 6
    NO_STORE = 10
    LOCKED = 11
    INTERRUPTED = 130


class StatecacheError(Exception):
    """`code` is the stable word that scripts find in the JSON error."""

    code = "failed"
    exit_code = Exit.FAILED

    def __init__(self, message: str, details: object = None) -> None:
        """`details` are the fields of the JSON that stand beside the error."""
        super().__init__(message)
        self.details = details


class UsageError(StatecacheError):
    code = "usage"
    exit_code = Exit.USAGE


class InputError(StatecacheError):
    """A path or file that cannot be used."""

    code = "bad_input"


class DownloadError(StatecacheError):
    code = "download_failed"


class ModelError(StatecacheError):
    """A model or embedder that is missing or broken."""

    code = "bad_model"


class UnsupportedModelError(ModelError):
    code = "unsupported_model"


class MissError(StatecacheError):
    """A state is not in the store, and the user would rather fail than wait for it."""

    code = "state_missing"


class ClusterError(StatecacheError):
    code = "cluster_failed"


class CancelledError(StatecacheError):
    code = "cancelled"


class ServerError(StatecacheError):
    """A server cannot start, does not answer, or turns a request away."""

    code = "server_failed"


class DamagedStoreError(StatecacheError):
    code = "store_damaged"
    exit_code = Exit.DAMAGED


class IncompatibleError(StatecacheError):
    code = "incompatible"
    exit_code = Exit.INCOMPATIBLE


class NoStoreError(StatecacheError):
    code = "no_store"
    exit_code = Exit.NO_STORE


class LockedError(StatecacheError):
    code = "locked"
    exit_code = Exit.LOCKED


@contextmanager
def needing_extra(name: str) -> Iterator[None]:
    """Around the import of what only the extra `name` installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise StatecacheError(
            f"{error.name} is not installed: run `pip install 'statecache[{name}]'`"
        ) from error
