"""Find the files of a source."""

import os
from collections.abc import Callable, Container, Iterator
from itertools import pairwise
from pathlib import Path


def absolute(path: Path) -> Path:
    """A source's lasting name. A link to a file keeps its own name, and so its suffix."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def root_of(source: Path) -> Path:
    """The folder that a source's paths are relative to."""
    return source if source.is_dir() else source.parent


def is_covered(path: Path, sources: Container[Path]) -> bool:
    """Whether walking one of `sources` above `path` finds all that walking `path` would."""
    for inner, folder in pairwise((path, *path.parents)):
        if inner.name.startswith("."):
            return False
        if folder in sources:
            return True
    return False


def may_be_file(path: Path) -> bool:
    """False for pipes and broken links; True if we may not look, so that reading says why."""
    try:
        return path.is_file()
    except OSError:
        return True


def walk(source: Path, store: Path, on_error: Callable[[str, OSError], None]) -> Iterator[str]:
    """Paths relative to `root_of(source)`, in a fixed order.

    Hidden names and the store itself are passed over, and links to folders are not followed.
    `on_error` hears of each folder that cannot be listed.
    """
    if not source.is_dir():
        yield source.name
        return
    folders = [""]
    while folders:
        folder = folders.pop()
        try:
            with os.scandir(source / folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            on_error(folder, error)
            continue
        for entry in entries:
            if entry.name.startswith(".") or entry.path == str(store):
                continue
            if entry.is_dir(follow_symlinks=False):
                folders.append(f"{folder}{entry.name}/")
            else:
                yield folder + entry.name
