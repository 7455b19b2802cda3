"""Failures that a user can fix. A message says what failed, where, and what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Self


class Exit(IntEnum):
    """The exit codes. docs/reference.md is generated from their meanings."""

    DONE = 0, "Done, even if nothing was found, the question was declined or files were skipped."
    FAILED = 1, "Failed."
    USAGE = 2, "A wrong option, setting or question, or more text than the model's context holds."
    SOME_INPUT_BAD = 3, "Done, but some files were newly unreadable, or some batch rows were bad."
    WORK_LEFT = 4, "Stopped by `--max-time` with work left. It takes precedence over 3."
    DAMAGED = 5, "The store is damaged: run `statecache repair`."
    INCOMPATIBLE = 6, "The model, embedder, a setting or the format differs from the store's."
    NO_STORE = 10, "There is no store."
    LOCKED = 11, "Another run is writing to the store."
    INTERRUPTED = 130, "Interrupted by Ctrl-C or SIGTERM. Finished work is kept."

    meaning: str

    def __new__(cls, code: int, meaning: str) -> Self:
        member = int.__new__(cls, code)
        member._value_, member.meaning = code, meaning
        return member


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


class InterruptError(StatecacheError):
    code = "interrupted"
    exit_code = Exit.INTERRUPTED


def how_to_install(extra: str) -> str:
    """The package is on no index, so an extra is installed from wherever the package came from."""
    return (
        f"install statecache again with its `{extra}` extra. In a checkout that is "
        f"`pip install '.[{extra}]'`; from a wheel or git, `pip install 'statecache[{extra}] @ "
        "URL'`. `pipx install --force` and `uv tool install` take the same argument"
    )


def missing_extra(name: str, module: str) -> StatecacheError:
    return StatecacheError(f"{module} is not installed: {how_to_install(name)}")


@contextmanager
def needing_extra(name: str) -> Iterator[None]:
    """Around the import of what only the extra `name` installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise missing_extra(name, (error.name or name).partition(".")[0]) from error
