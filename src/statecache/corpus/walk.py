"""Find the files of a source."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

from statecache.corpus.patterns import GITIGNORE, Sieve
from statecache.files import signature

_MARKS_OF_A_STORE = {"catalog.sqlite", "lock"}  # as store/location.py, a layer above, names them


class Listing(NamedTuple):
    folder: str  # relative to the source, with a final slash; empty for the source itself
    names: list[str]  # of all that is neither hidden nor a folder
    sieve: Sieve
    fingerprint: str = ""  # it changes with any of those files, and with what passes
    has_sifted: bool = False  # a subfolder did not pass
    error: OSError | None = None

    def paths(self) -> Iterator[str]:
        paths = (self.folder + name for name in sorted(self.names))
        return filter(self.sieve.passes, paths)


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


def walk(source: Path, sieve: Sieve) -> Iterator[Listing]:
    """Hidden names and stores are passed over, and links to folders are not followed."""
    if not source.is_dir():  # a file that was named passes every pattern
        yield Listing("", [source.name], Sieve())
        return
    waiting = [("", sieve)]
    while waiting:
        folder, sieve = waiting.pop()
        try:
            listing, subfolders = _list(source, folder, sieve)
        except OSError as error:
            yield Listing(folder, [], sieve, error=error)
            continue
        passing = [path for path in sorted(subfolders, reverse=True) if listing.sieve.passes(path)]
        waiting += [(path, listing.sieve) for path in passing]
        yield listing._replace(has_sifted=len(passing) < len(subfolders))


def reaches(source: Path, sieve: Sieve, path: Path) -> bool:
    """Whether a walk of `source` comes to `path`, which lies below it."""
    folder = ""
    for name in path.relative_to(source).parts:
        here = source / folder
        if name.startswith(".") or all(os.path.exists(here / mark) for mark in _MARKS_OF_A_STORE):
            return False
        sieve = sieve.entering(source, folder)
        folder += name + "/" * os.path.isdir(here / name)
        if not sieve.passes(folder):
            return False
    return True


def _list(source: Path, folder: str, sieve: Sieve) -> tuple[Listing, list[str]]:
    """This loop is all that an idle run does for each file."""
    names, subfolders, hasher = [], [], xxhash.xxh3_128()
    descriptor = os.open(source / folder, os.O_RDONLY | os.O_DIRECTORY)  # spares each stat the path
    try:
        for entry in os.scandir(descriptor):
            name = entry.name
            if name == GITIGNORE:
                sieve = sieve.entering(source, folder)
            elif name.startswith("."):
                pass
            elif entry.is_dir(follow_symlinks=False):
                subfolders.append(f"{folder}{name}/")
            else:
                names.append(name)
                try:
                    seen = signature(entry.stat())
                except OSError as error:
                    seen = str(error.errno)
                hasher.update(f"{name}/{seen}/".encode(errors="surrogateescape"))
    finally:
        os.close(descriptor)
    if _MARKS_OF_A_STORE.issubset(names):
        return Listing(folder, [], sieve), []
    skipped = sorted(sieve.skipped.intersection(folder + name for name in names if sieve.skipped))
    hasher.update(ascii((skipped, sieve.fingerprint())).encode())
    return Listing(folder, names, sieve, hasher.hexdigest()), subfolders
