"""Which of a source's files are wanted. Patterns are spelt as in .gitignore."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Literal

import msgspec
from msgspec.structs import astuple

from statecache.corpus.gitignore import Ignores, patterns_in, verdict
from statecache.errors import UsageError
from statecache.files import digest

Patterns = tuple[str, ...]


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

    def says_anything(self) -> bool:
        return any(astuple(self.added_to(Rules())))

    def within(self, standing: "Rules") -> "Rules":
        """What either excludes stays out, so a new settings file never lets drafts in."""
        return Rules(
            self.include or standing.include,
            (*(standing.exclude or ()), *(self.exclude or ())),
            self.text_field or standing.text_field,
            self.encoding or standing.encoding or None,
        )

    def check(self) -> None:
        for pattern in filter(None, (*(self.include or ()), *(self.exclude or ()))):
            if not patterns_in(os.fsencode(pattern)):
                raise UsageError(f"{pattern!r} is not a pattern: write it as in .gitignore")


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
        if self.exclude and verdict(self.exclude, path):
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
        verdicts = (verdict(self.include, each) for each in (path, *folders))
        return next((found for found in verdicts if found is not None), False)
