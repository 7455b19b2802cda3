"""Which of a source's files are wanted: the user's patterns, and what git ignores.

Patterns are as in .gitignore. Paths are relative to a source, and a folder's ends with a slash.
"""

import codecs
import io
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Literal, NamedTuple

import msgspec
from msgspec.structs import astuple

from statecache.errors import UsageError
from statecache.files import digest

if TYPE_CHECKING:
    from dulwich.ignore import Pattern

Patterns = tuple[str, ...]

GIT, GITIGNORE = ".git", ".gitignore"


class Rules(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a source is read. None means that nothing was said."""

    include: Patterns | None = None
    exclude: Patterns | None = None
    text_field: str | None = None
    encoding: str | None = None  # of the files that are not Unicode

    def over(self, older: "Rules") -> "Rules":
        pairs = zip(astuple(self), astuple(older), strict=True)
        return Rules(*(old if new is None else new for new, old in pairs))

    def added_to(self, older: "Rules") -> "Rules":
        """Patterns add up. An empty pattern, or encoding, clears what was before it."""

        def joined(old: Patterns | None, new: Patterns | None) -> Patterns | None:
            kept = () if "" in (new or ()) else old or ()
            return tuple(dict.fromkeys(filter(None, (*kept, *(new or ()))))) or None

        patterns = joined(older.include, self.include), joined(older.exclude, self.exclude)
        encoding = self.over(older).encoding or None
        return Rules(*patterns, self.text_field or older.text_field, encoding)

    def below(self, folder: str) -> "Rules":
        """What a source at `folder` takes over, so that nothing excluded comes in through it."""
        anchor = re.compile(rf"^/?{re.escape(folder)}/(?=.)")
        exclude = tuple(anchor.sub("/", pattern) for pattern in self.exclude or ())
        return Rules(None, exclude, self.text_field, self.encoding)

    def is_set(self) -> bool:
        return any(astuple(self.added_to(Rules())))

    def within(self, global_rules: "Rules") -> "Rules":
        """What either excludes stays out, so a new settings file never lets drafts in."""
        return Rules(
            self.include or global_rules.include,
            (*(global_rules.exclude or ()), *(self.exclude or ())),
            self.text_field or global_rules.text_field,
            self.encoding or global_rules.encoding or None,
        )

    def check(self) -> None:
        for pattern in filter(None, (*(self.include or ()), *(self.exclude or ()))):
            if not _patterns_in(os.fsencode(pattern)):
                raise UsageError(f"{pattern!r} is not a pattern: write it as in .gitignore")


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
        if not (content := _content(here / GITIGNORE)) or (here / GITIGNORE).is_symlink():
            return outer
        return Ignores((_IgnoreFile(content, len(folder)), *outer.files), outer.ignore_case)

    def cover(self, path: str) -> bool:
        """Given that they cover no folder above it."""
        for content, cut, prefix in self.files:
            if (found := _verdict(content, prefix + path[cut:], self.ignore_case)) is not None:
                return found
        return False


@dataclass(frozen=True)
class PathFilter:
    """What passes in one folder of a source. Paths are relative to the source."""

    include: bytes = b""  # a pattern on each line
    exclude: bytes = b""
    skipped: frozenset[str] = frozenset()  # these very files and folders
    ignores: Ignores = field(default_factory=Ignores)

    @classmethod
    def of(cls, source: Path, rules: Rules, skipped: Iterable[str] = ()) -> "PathFilter":
        lines = ("\n".join(filter(None, it or ())) for it in (rules.include, rules.exclude))
        include, exclude = map(os.fsencode, lines)
        ignores = Ignores.above(source) if os.path.isdir(source) else Ignores()
        return cls(include, exclude, frozenset(skipped), ignores)

    def entering(self, source: Path, folder: str) -> "PathFilter":
        return replace(self, ignores=self.ignores.entering(source, folder))

    def why_not(self, path: str) -> Literal["skipped", "gitignore", "pattern"] | None:
        """A folder's path ends with a slash. The folders above it have passed."""
        if path.rstrip("/") in self.skipped:
            return "skipped"
        if self.exclude and _verdict(self.exclude, path):
            return "pattern"
        if self.ignores.cover(path):
            return "gitignore"
        return "pattern" if self.include and not self._includes(path) else None

    def fingerprint(self) -> str:
        return digest(self.include, self.exclude, self.ignores)

    def _includes(self, path: str) -> bool:
        if path.endswith("/"):
            return True
        folders = (f"{folder}/" for folder in PurePosixPath(path).parents[:-1])
        verdicts = (_verdict(self.include, each) for each in (path, *folders))
        return next((found for found in verdicts if found is not None), False)


def _verdict(lines: bytes, path: str, ignore_case: bool = False) -> bool | None:
    """Of the last line that matches that very path: False if it begins with `!`."""
    name, is_folder = os.fsencode(path.rstrip("/")), path.endswith("/")
    for pattern in reversed(_patterns_in(lines, ignore_case)):
        if pattern.matches(name, is_folder):
            return pattern.is_exclude
    return None


@cache
def _patterns_in(lines: bytes, ignore_case: bool = False) -> "list[Pattern]":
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
    if link := _content(git):  # a submodule or a worktree
        git = top / os.fsdecode(link.removeprefix(b"gitdir:").strip())
        git /= os.fsdecode(_content(git / "commondir").strip())
    paths, ignore_case = [git / "info/exclude"], False
    with suppress(OSError, ValueError):  # git itself would refuse to run
        own = ConfigFile.from_file(io.BytesIO(_content(git / "config")))
        config = StackedConfig([own, *StackedConfig.default_backends()])
        paths.append(top / os.path.expanduser(default_user_ignore_filter_path(config)))  # noqa: PTH111
        ignore_case = config.get_boolean(b"core", b"ignorecase", False)
    return Ignores(tuple(_IgnoreFile(it, cut) for it in map(_content, paths) if it), ignore_case)


def _content(path: Path) -> bytes:
    return path.read_bytes().removeprefix(codecs.BOM_UTF8) if os.path.isfile(path) else b""
