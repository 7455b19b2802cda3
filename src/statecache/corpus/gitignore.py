"""What git ignores. Paths are relative to a source, and a folder's ends with a slash."""

import codecs
import io
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from dulwich.ignore import Pattern

GIT, GITIGNORE = ".git", ".gitignore"


class _IgnoreFile(NamedTuple):
    content: bytes
    cut: int  # to get a path as this file sees it, take so many characters off its front,
    prefix: str = ""  # and put this there


@dataclass(frozen=True)
class Ignores:
    """The rules that hold in one folder."""

    files: tuple[_IgnoreFile, ...] = ()  # the first that has a verdict counts
    ignore_case: bool = False

    @classmethod
    def above(cls, source: Path) -> "Ignores":
        """Those of the repository around `source`. None if they ignore it, as it was named."""
        tops = (folder for folder in (source, *source.parents) if os.path.exists(folder / GIT))
        top, ignores, folder = next(tops, source), cls(), ""
        for name in source.relative_to(top).parts:
            ignores = ignores.entering(top, folder)
            if ignores.cover(folder := f"{folder}{name}/"):
                return cls()
        files = (_IgnoreFile(file.content, 0, folder[file.cut :]) for file in ignores.files)
        return cls(tuple(files), ignores.ignore_case)

    def entering(self, source: Path, folder: str) -> "Ignores":
        here = source / folder
        outer = _of_repository(here, len(folder)) if os.path.exists(here / GIT) else self
        if not (content := _read(here / GITIGNORE)) or (here / GITIGNORE).is_symlink():
            return outer
        return Ignores((_IgnoreFile(content, len(folder)), *outer.files), outer.ignore_case)

    def cover(self, path: str) -> bool:
        """Given that they cover no folder above it."""
        for content, cut, prefix in self.files:
            if (found := verdict(content, prefix + path[cut:], self.ignore_case)) is not None:
                return found
        return False


def verdict(lines: bytes, path: str, ignore_case: bool = False) -> bool | None:
    """Of the last line that matches that very path: False if it begins with `!`."""
    name, is_folder = os.fsencode(path.rstrip("/")), path.endswith("/")
    for pattern in reversed(patterns_in(lines, ignore_case)):
        if pattern.matches(name, is_folder):
            return pattern.is_exclude
    return None


@cache
def patterns_in(lines: bytes, ignore_case: bool = False) -> "list[Pattern]":
    from dulwich.ignore import Pattern, read_ignore_patterns
    from dulwich.wildmatch import MalformedPattern

    patterns = []
    for line in read_ignore_patterns(io.BytesIO(lines)):
        with suppress(MalformedPattern):  # git passes over such a line too
            patterns.append(Pattern(line, ignore_case))
    return [pattern for pattern in patterns if not pattern.is_empty]


def _of_repository(top: Path, cut: int) -> Ignores:
    """Its `info/exclude`, then the user's own file. The rules of a repository around it end."""
    from dulwich.config import ConfigFile, StackedConfig
    from dulwich.ignore import default_user_ignore_filter_path

    git = top / GIT
    if link := _read(git):  # a submodule or a worktree
        git = top / os.fsdecode(link.removeprefix(b"gitdir:").strip())
        git /= os.fsdecode(_read(git / "commondir").strip())
    paths, ignore_case = [git / "info/exclude"], False
    with suppress(OSError, ValueError):  # git itself would refuse to run
        own = ConfigFile.from_file(io.BytesIO(_read(git / "config")))
        config = StackedConfig([own, *StackedConfig.default_backends()])
        paths.append(top / os.path.expanduser(default_user_ignore_filter_path(config)))  # noqa: PTH111
        ignore_case = config.get_boolean(b"core", b"ignorecase", False)
    return Ignores(tuple(_IgnoreFile(it, cut) for it in map(_read, paths) if it), ignore_case)


def _read(path: Path) -> bytes:
    return path.read_bytes().removeprefix(codecs.BOM_UTF8) if os.path.isfile(path) else b""
