"""Find the files of a source."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path


def absolute(path: Path) -> Path:
    """A source's lasting name. A link to a file keeps its own name, and so its suffix."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def root_of(source: Path) -> Path:
    """The folder that a source's paths are relative to."""
    return source if source.is_dir() else source.parent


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
