"""Find the files of a source, and say why the others are left out."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import xxhash

from statecache.corpus.patterns import GIT, GITIGNORE, PathFilter
from statecache.corpus.readers import Kind, kind_of
from statecache.corpus.secrets import is_secret_name
from statecache.files import signature

# As store/location.py, a layer above, names them.
_STORE, _MARKS_OF_A_STORE = ".statecache", {"catalog.sqlite", "lock"}
_DISCARDED_MAIL = re.compile(r"\.(?:trash|deleted|junk|spam)\b", re.IGNORECASE)

Reason = Literal["secret", "link", "hidden", "gitignore", "pattern", "kind", "special", "empty"]


class Listing(NamedTuple):
    folder: str  # relative to the source, with a final slash; empty for the source itself
    names: list[str]  # of all that is neither hidden nor a folder
    path_filter: PathFilter
    fingerprint: str = ""  # it changes with any of those files, and with what passes
    barred: frozenset[str] = frozenset()  # the names of the links that are not followed
    passed_over: Sequence[tuple[str, Reason]] = ()  # hidden names, and subfolders
    has_sifted: bool = False  # a subfolder did not pass
    is_named: bool = False  # the source is this one file, which no rule keeps out
    error: OSError | None = None

    def files(self) -> Iterator[tuple[str, Kind | Reason]]:
        """Each path, with how it is read or why it is not."""
        for name in sorted(self.names):
            path = self.folder + name
            if (why := self.path_filter.why_not(path)) != "skipped":
                yield path, why or ("link" if name in self.barred else self._kind(path))

    def _kind(self, path: str) -> Kind | Reason:
        if not is_secret_name(path):
            return kind_of(path) or "kind"
        return (self.is_named and (kind_of(path) or kind_of("unmarked"))) or "secret"


def absolute(path: Path) -> Path:
    """A source's lasting name. A link to a file keeps its own name, and so its suffix."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def root_of(source: Path) -> Path:
    """The folder that a source's paths are relative to."""
    return source if source.is_dir() else source.parent


def may_be_file(path: Path) -> bool:
    """False for pipes and broken links; True if we may not look, so that reading says why."""
    try:
        return path.is_file()
    except OSError:
        return True


def walk(source: Path, path_filter: PathFilter) -> Iterator[Listing]:
    """Stores are passed over, as is whatever `path_filter` skips, without a word."""
    if not source.is_dir():
        yield Listing("", [source.name], PathFilter(), is_named=True)
        return
    waiting, for_links = [("", path_filter)], replace(path_filter, include=b"")
    while waiting:
        folder, path_filter = waiting.pop()
        try:
            listing, subfolders = _list(source, folder, path_filter, for_links)
        except OSError as error:
            yield Listing(folder, [], path_filter, error=error)
            continue
        whys = {
            path: listing.path_filter.why_not(path) for path in sorted(subfolders, reverse=True)
        }
        waiting += [(path, listing.path_filter) for path, why in whys.items() if not why]
        sifted = ((path, why) for path, why in whys.items() if why and why != "skipped")
        passed_over = sorted([*listing.passed_over, *sifted])
        yield listing._replace(passed_over=passed_over, has_sifted=any(whys.values()))


def reaches(source: Path, path_filter: PathFilter, path: Path) -> bool:
    """Whether a walk of `source` comes to `path`, which lies below it."""
    folder, below = "", path_filter
    for name in path.relative_to(source).parts:
        here = source / folder
        is_hidden = name.startswith(".") and not _is_mail_folder(here, name)
        if is_hidden or all(os.path.exists(here / mark) for mark in _MARKS_OF_A_STORE):
            return False
        below = below.entering(source, folder)
        folder += name + "/" * os.path.isdir(here / name)
        if below.why_not(folder):
            return False
    if is_secret_name(folder):
        return False
    return not path.is_symlink() or _is_followed(source, replace(path_filter, include=b""), path)


def _is_mail_folder(parent: Path, name: str) -> bool:
    """In a Maildir, the dot of `.Sent` marks a folder of mail, and hides nothing."""
    marks = (folder / it for folder in (parent, parent / name) for it in ("cur", "new"))
    return all(map(os.path.isdir, marks)) and not _DISCARDED_MAIL.search(name)


def _is_followed(source: Path, path_filter: PathFilter, link: Path) -> bool:
    """Only to a file that the walk comes to anyway, or a link would be a way around every rule."""
    source, target = Path(os.path.realpath(source)), Path(os.path.realpath(link))
    if not target.is_relative_to(source) or not os.path.isfile(target):
        return False
    return reaches(source, path_filter, target)


def _list(
    source: Path, folder: str, path_filter: PathFilter, for_links: PathFilter
) -> tuple[Listing, list[str]]:
    """This loop is all that a no-op run does for each file."""
    names, hidden, links, subfolders, hasher = [], set(), [], [], xxhash.xxh3_128()
    descriptor = os.open(source / folder, os.O_RDONLY | os.O_DIRECTORY)  # spares each stat the path
    try:
        for entry in os.scandir(descriptor):
            name = entry.name
            if name.startswith(".") and not _is_mail_folder(source / folder, name):
                hidden.add(name)
            elif entry.is_dir(follow_symlinks=False):
                subfolders.append(f"{folder}{name}/")
            else:
                names.append(name)
                if entry.is_symlink():
                    links.append(name)
                try:
                    seen = signature(entry.stat())
                except OSError as error:
                    seen = str(error.errno)
                hasher.update(f"{name}/{seen}/".encode(errors="surrogateescape"))
    finally:
        os.close(descriptor)
    if _MARKS_OF_A_STORE.issubset(names):
        return Listing(folder, [], path_filter), []
    if GIT in hidden or GITIGNORE in hidden:
        path_filter = path_filter.entering(source, folder)
    barred = sorted(it for it in links if not _is_followed(source, for_links, source / folder / it))
    skipped = sorted(
        path_filter.skipped.intersection(folder + name for name in names if path_filter.skipped)
    )
    hasher.update(ascii((skipped, barred, path_filter.fingerprint())).encode())
    passed_over: list[tuple[str, Reason]] = [
        (folder + name, "hidden") for name in hidden - {GIT, GITIGNORE, _STORE}
    ]
    listing = Listing(
        folder, names, path_filter, hasher.hexdigest(), frozenset(barred), passed_over
    )
    return listing, subfolders
