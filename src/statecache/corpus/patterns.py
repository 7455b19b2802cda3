"""Which of a source's files are wanted. Patterns are spelt as in .gitignore."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import astuple

from statecache.errors import UsageError
from statecache.files import digest

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

GITIGNORE = ".gitignore"
Patterns = tuple[str, ...]


class Rules(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a source is read. None means that nothing was said."""

    include: Patterns | None = None
    exclude: Patterns | None = None
    text_field: str | None = None

    def over(self, older: "Rules") -> "Rules":
        pairs = zip(astuple(self), astuple(older), strict=True)
        return Rules(*(old if new is None else new for new, old in pairs))

    def added_to(self, older: "Rules") -> "Rules":
        """Patterns add up, and an empty one clears those before it."""

        def joined(old: Patterns | None, new: Patterns | None) -> Patterns | None:
            kept = () if "" in (new or ()) else old or ()
            return tuple(dict.fromkeys(filter(None, (*kept, *(new or ()))))) or None

        patterns = joined(older.include, self.include), joined(older.exclude, self.exclude)
        return Rules(*patterns, self.text_field or older.text_field)

    def below(self, folder: str) -> "Rules":
        """What a source at `folder` takes over, so that nothing excluded comes in through it."""
        anchor = re.compile(rf"^/?{re.escape(folder)}/(?=.)")
        return Rules(None, tuple(anchor.sub("/", p) for p in self.exclude or ()), self.text_field)

    def says_anything(self) -> bool:
        return any(astuple(self.added_to(Rules())))

    def within(self, standing: "Rules") -> "Rules":
        """What either excludes stays out, so a new settings file never lets drafts in."""
        return Rules(
            self.include or standing.include,
            (*(standing.exclude or ()), *(self.exclude or ())),
            self.text_field or standing.text_field,
        )

    def check(self) -> None:
        for pattern in filter(None, (*(self.include or ()), *(self.exclude or ()))):
            if not _compiled((pattern,)).patterns:
                raise UsageError(f"{pattern!r} is not a pattern: write it as in .gitignore")


@dataclass(frozen=True)
class Sieve:
    """What passes in one folder of a source. Paths are relative to the source."""

    include: Patterns = ()
    exclude: Patterns = ()
    skipped: frozenset[str] = frozenset()  # these very files and folders
    # Each .gitignore from the innermost out: what to cut from a path, what to put before it, and
    # the file's lines.
    ignores: tuple[tuple[int, str, Patterns], ...] = ()

    @classmethod
    def of(cls, source: Path, rules: Rules, skipped: Iterable[str] = ()) -> "Sieve":
        include, exclude = (tuple(filter(None, p or ())) for p in (rules.include, rules.exclude))
        sieve = cls(include, exclude, frozenset(skipped))
        inherited = replace(sieve, ignores=_ignores_above(source))
        return sieve if inherited._is_ignored("") else inherited  # it was named all the same

    def entering(self, source: Path, folder: str) -> "Sieve":
        lines = _read_gitignore(source / folder)
        return replace(self, ignores=((len(folder), "", lines), *self.ignores)) if lines else self

    def passes(self, path: str) -> bool:
        """A folder's path ends with a slash. Hidden names are the walk's concern."""
        if path.rstrip("/") in self.skipped or self._is_ignored(path):
            return False
        if self.exclude and _compiled(self.exclude).match_file(path):
            return False
        return path.endswith("/") or not self.include or _compiled(self.include).match_file(path)

    def fingerprint(self) -> str:
        return digest(self.include, self.exclude, self.ignores)

    def _is_ignored(self, path: str) -> bool:
        for cut, prefix, lines in self.ignores:
            if (verdict := _compiled(lines).check_file(prefix + path[cut:]).include) is not None:
                return verdict
        return False


@cache
def _compiled(lines: Patterns) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    patterns: list[Any] = []
    for line in lines:
        with suppress(ValueError):  # git passes over a malformed line too
            patterns.extend(GitIgnoreSpec.from_lines([line]).patterns)
    return GitIgnoreSpec([pattern for pattern in patterns if pattern.include is not None])


def _ignores_above(source: Path) -> tuple[tuple[int, str, Patterns], ...]:
    """Up to the top of the repository that holds `source`, if one does."""
    above = []
    for folder in (source, *source.parents):
        if folder != source:
            above.append(folder)
        if os.path.exists(folder / ".git"):
            found = ((0, f"{source.relative_to(each)}/", _read_gitignore(each)) for each in above)
            return tuple(ignore for ignore in found if ignore[2])
    return ()


def _read_gitignore(folder: Path) -> Patterns:
    if not os.path.isfile(path := folder / GITIGNORE):
        return ()
    return tuple(path.read_text("utf-8-sig", errors="surrogateescape").splitlines())
