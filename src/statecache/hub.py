"""Downloads from the Hugging Face Hub: the only use of the network."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from statecache.errors import DownloadError, ModelError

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
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(files)))
    except errors.GatedRepoError as error:
        raise DownloadError(
            f"the {what} {repository} is gated: accept its terms on huggingface.co and set HF_TOKEN"
        ) from error
    except Exception as error:  # the client lets its HTTP library's own errors through
        raise DownloadError(
            f"the {what} {repository} is not a folder here and could not be downloaded "
            f"({type(error).__name__}): check the name and the network, or give --{what} a folder"
        ) from error
