"""Downloads from the Hugging Face Hub: the only use of the network."""

import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

from statecache.errors import DownloadError, ModelError
from statecache.progress import SILENT

REPORTER = ContextVar("reporter of downloads", default=SILENT)

_REFERENCE = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")


def locate(name: str, files: Sequence[str], what: str) -> tuple[Path, str]:
    """The folder for `name`, a path or `HUB_ID[@REVISION]`, and a name that pins it.

    From the Hub, only those of `files` that exist are fetched. `what` is the flag's name.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder.resolve(), str(folder.resolve())
    if folder.exists() or not _REFERENCE.fullmatch(name):
        raise ModelError(
            f"no {what} at {name}: give --{what} a folder, or a Hub id such as owner/name"
        )
    repository, _, revision = name.partition("@")
    folder = _download(repository, revision or None, files, what)
    return folder, f"{repository}@{folder.name}"  # a snapshot's folder is named by its commit


def _download(repository: str, revision: str | None, files: Sequence[str], what: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import errors, snapshot_download

    try:
        with _reporting_bars(f"downloading the {what}") as bars:
            folder = snapshot_download(
                repository, revision=revision, allow_patterns=list(files), tqdm_class=bars
            )
        return Path(folder)
    except errors.GatedRepoError as error:
        raise DownloadError(
            f"the {what} {repository} is gated: accept its terms on huggingface.co and set HF_TOKEN"
        ) from error
    except Exception as error:  # the client lets its HTTP library's own errors through
        raise DownloadError(
            f"the {what} {repository} is not a folder here and could not be downloaded "
            f"({type(error).__name__}): check the name and the network, or give --{what} a folder"
        ) from error


@contextmanager
def _reporting_bars(title: str) -> Iterator[type]:
    """In place of the client's bars, which it draws even if all is cached: one task, if need be."""
    from huggingface_hub.utils.tqdm import tqdm

    reporter, lock, stack, shown_mb = REPORTER.get(), threading.Lock(), ExitStack(), 0
    advance = cache(lambda: stack.enter_context(reporter.task(title, None, "MB")))

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]
            self.count = 0

        def update(self, n: float | None = 1) -> None:
            nonlocal shown_mb
            with lock:  # several bars count the same bytes, and the one that is ahead is shown
                self.count += int(n or 0)
                if (ahead := self.count // 10**6 - shown_mb) > 0:
                    advance()(ahead)
                    shown_mb += ahead

    with stack:
        yield Bar
