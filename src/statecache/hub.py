"""Downloads from the Hugging Face Hub: the only use of the network.

Files are fetched by name, since a mirror may serve no listing, and kept in the client's own cache
layout, so that other programs share them. `hf_hub_download` is not used: it checks no hash, and
throws away what an interrupted run has fetched.
"""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from statecache.errors import DownloadError, ModelError, StatecacheError
from statecache.files import sync_to_disk, write_file
from statecache.progress import SILENT, Advance

if TYPE_CHECKING:
    from huggingface_hub import HfFileMetadata

REPORTER = ContextVar("reporter of downloads", default=SILENT)

_PART = r"\w[\w.-]*"  # of a path, and never `..`
_REFERENCE = re.compile(rf"{_PART}/{_PART}(@{_PART}(/{_PART})*)?")
_FILE = re.compile(rf"{_PART}(/{_PART})*")
_SHA1, _SHA256 = re.compile("[0-9a-f]{40}"), re.compile("[0-9a-f]{64}")
_WITHOUT_DOWNLOAD = {"model": "--model builtin", "embedder": "--embedder none"}
_MB = 10**6


class _UnreachableError(DownloadError):
    """The Hub gave no answer, as opposed to a refusal."""


def locate(
    name: str,
    files: Sequence[str],
    what: str,
    *,
    sha256: Mapping[str, str] = MappingProxyType({}),
    follow: bool = True,
) -> tuple[Path, str]:
    """The folder for `name`, a path or `HUB_ID[@REVISION]`, and a name that pins it.

    From the Hub, those of `files` that exist are fetched. At least one must exist, unless the
    commit is cached already. One that has a digest in `sha256` must exist, and its download must
    match. `what` is the flag's name.

    Without `follow`, a branch stays at the commit that it had when it was first used. That is for
    what every query opens, and no store names by commit.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder.resolve(), str(folder.resolve())
    if folder.exists() or not _REFERENCE.fullmatch(name):
        raise ModelError(
            f"no {what} at {name}: give --{what} a folder, or a Hub id such as owner/name"
        )
    if bad := [file for file in files if not _FILE.fullmatch(file)]:
        raise ModelError(f"{name} names a file {bad[0]!r}, which cannot be fetched: use another")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import constants

    hub_id, _, revision = name.partition("@")
    root = Path(constants.HF_HUB_CACHE, f"models--{hub_id.replace('/', '--')}")
    repository = _Repository(hub_id, root, what, sha256)
    fetch = repository.fetch if follow else repository.fetch_pinned
    commit = fetch(revision or "main", files)
    return root / "snapshots" / commit, f"{hub_id}@{commit}"


@dataclass(frozen=True)
class _Repository:
    hub_id: str
    root: Path  # in the cache
    what: str
    sha256: Mapping[str, str]

    def fetch(self, revision: str, files: Sequence[str]) -> str:
        """Bring `files` into the cache, all from one commit, and return that."""
        is_pinned = _SHA1.fullmatch(revision)
        cached = revision if is_pinned else self._read_ref(revision)
        try:
            commit = revision if is_pinned else self._resolve(revision, files)
            if unknown := self._unknown(commit, files):
                self._download_all(commit, unknown)
        except _UnreachableError:
            if not (cached and self._suffices(cached, files)):
                raise
            return cached
        if commit != cached:
            # Last, so that a branch never names a commit whose download broke off.
            self._write_ref(revision, commit)
        return commit

    def fetch_pinned(self, revision: str, files: Sequence[str]) -> str:
        """As `fetch`, but pinned by a ref of our own, as other programs move the branch."""
        if _SHA1.fullmatch(revision):
            return self.fetch(revision, files)
        own = f"statecache/{revision}"
        before = self._read_ref(own)
        commit = self.fetch(before or self._read_ref(revision) or revision, files)
        if commit != before:
            self._write_ref(own, commit)
        return commit

    def _read_ref(self, name: str) -> str | None:
        ref = self._path("refs", name)
        return ref.read_text().strip() if ref.is_file() else None

    def _write_ref(self, name: str, commit: str) -> None:
        ref = self._path("refs", name)
        with suppress(OSError):  # a cache may be read-only
            ref.parent.mkdir(parents=True, exist_ok=True)
            write_file(ref, commit.encode())

    def _resolve(self, revision: str, files: Sequence[str]) -> str:
        for name in files:
            if (found := self._look_up(revision, name)) is not None:
                if not _SHA1.fullmatch(commit := found.commit_hash or ""):
                    raise self._error("the server names no commit", kind=_UnreachableError)
                return commit
        raise self._error(f"{files[0]} was not found at {revision}", "check the name")

    def _unknown(self, commit: str, files: Sequence[str]) -> list[str]:
        """Those that are neither cached nor known to be absent."""
        return [
            name
            for name in files
            if not self._path("snapshots", commit, name).is_file()
            and (name in self.sha256 or not self._path(".no_exist", commit, name).is_file())
        ]

    def _suffices(self, commit: str, files: Sequence[str]) -> bool:
        """Whether the cache suffices offline. Other programs do not record absent files."""
        unknown = self._unknown(commit, files)
        if any(n in self.sha256 or self._path(".partial", commit, n).exists() for n in unknown):
            return False
        if 0 < len(unknown) < len(files):
            REPORTER.get().note(f"the Hub cannot be reached: using what is cached of {self.hub_id}")
        return len(unknown) < len(files)

    def _download_all(self, commit: str, files: Sequence[str]) -> None:
        found = {name: remote for name in files if (remote := self._look_up(commit, name))}
        absent = [name for name in files if name not in found]
        # A mirror's 404 is the same for a file, a commit and a repository.
        is_commit = bool(found) or self._path("snapshots", commit).is_dir()
        if lacking := [name for name in absent if name in self.sha256 or not is_commit]:
            raise self._error(f"{lacking[0]} was not found at {commit}", "check the name")
        with self._explaining_failure():
            for kind, names in ((".no_exist", absent), (".partial", found)):
                for path in (self._path(kind, commit, name) for name in names):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.touch()
            total_mb = sum(remote.size or 0 for remote in found.values()) // _MB
            reporter = REPORTER.get() if total_mb else SILENT
            with reporter.task(f"downloading the {self.what}", total_mb, "MB") as advance:
                bar = _bar_class(advance)
                for name, remote in found.items():
                    self._download(commit, name, remote, bar)

    def _download(self, commit: str, name: str, remote: "HfFileMetadata", bar: type) -> None:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.file_download import http_get
        from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]

        etag = remote.etag or ""
        if not (_SHA1.fullmatch(etag) or _SHA256.fullmatch(etag)):
            raise self._error(f"the server gives no hash for {name}", "check HF_ENDPOINT")
        partial, link = self._path(".partial", commit, name), self._path("snapshots", commit, name)
        blob, lock = self._path("blobs", etag), self.root.parent / ".locks" / self.root.name
        for folder in (link.parent, blob.parent, lock):
            folder.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock / f"{etag}.lock"):
            if blob.is_file():  # from another commit, or another process
                bar(initial=remote.size or 0)
                self._check(blob, name, etag)
                partial.unlink(missing_ok=True)
            else:
                with partial.open("ab") as file:
                    if remote.size is None or file.tell() > remote.size:
                        file.truncate(file.seek(0))
                    http_get(
                        hf_hub_url(self.hub_id, name, revision=commit),
                        file,
                        resume_size=file.tell(),
                        headers=build_hf_headers(),
                        expected_size=remote.size,
                        tqdm_class=bar,
                    )
                try:
                    self._check(partial, name, etag)
                finally:
                    partial.touch()  # even if empty, it shows that the file is wanted
                sync_to_disk(partial)
                partial.replace(blob)
            if not link.is_file():
                link.unlink(missing_ok=True)  # its blob may have been deleted
                try:
                    link.symlink_to(os.path.relpath(blob, link.parent))
                except OSError:  # a file system with no links
                    blob.replace(link)

    def _check(self, path: Path, name: str, etag: str) -> None:
        """An ETag is the SHA-256 of a large file, and git's id of any other."""
        for expected in {etag, self.sha256.get(name, etag)}:
            if _hash(path, like=expected) != expected:
                path.unlink()
                raise self._error(f"{name} has the wrong hash and was deleted", "try again")

    def _look_up(self, revision: str, name: str) -> "HfFileMetadata | None":
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        with self._explaining_failure():
            try:
                return get_hf_file_metadata(hf_hub_url(self.hub_id, name, revision=revision))
            except errors.HfHubHTTPError as error:
                if error.response.status_code != 404:
                    raise
                return None

    def _path(self, *parts: str) -> Path:
        return self.root.joinpath(*parts)

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except StatecacheError:
            raise
        except errors.GatedRepoError as error:
            advice = "accept its terms on huggingface.co and set HF_TOKEN"
            raise self._error("it is gated", advice) from error
        except errors.RepositoryNotFoundError as error:
            raise self._error("not found", "check the name, and HF_TOKEN") from error
        except errors.HfHubHTTPError as error:
            reason = f"HTTP {error.response.status_code}"
            raise self._error(reason, "check the name", _UnreachableError) from error
        except Exception as error:  # the client lets its HTTP library's own errors through
            if isinstance(error, OSError) and error.strerror:
                raise self._error(error.strerror, f"check {self.root.parent}") from error
            raise self._error(type(error).__name__, kind=_UnreachableError) from error

    def _error(
        self,
        reason: str,
        advice: str = "check the network",
        kind: type[DownloadError] = DownloadError,
    ) -> DownloadError:
        flag = _WITHOUT_DOWNLOAD.get(self.what)
        return kind(
            f"the {self.what} {self.hub_id} could not be downloaded ({reason}): {advice}, or give "
            f"--{self.what} a folder" + (f"; `{flag}` needs no download" if flag else "")
        )


def _hash(path: Path, like: str) -> str:
    header = f"blob {path.stat().st_size}\0".encode()
    start = hashlib.sha256() if _SHA256.fullmatch(like) else hashlib.sha1(header)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: start).hexdigest()


def _bar_class(advance: Advance) -> type:
    """In place of the client's bar for each file: all count towards one task, in MB."""
    from huggingface_hub.utils.tqdm import tqdm

    done = 0

    class Bar(tqdm):
        def __init__(self, initial: int = 0, **options: Any) -> None:
            super().__init__(disable=True)  # type: ignore[no-untyped-call]
            self.update(initial)

        def update(self, n: float | None = 1) -> None:
            nonlocal done
            before, done = done, done + int(n or 0)
            advance(done // _MB - before // _MB)

    return Bar
