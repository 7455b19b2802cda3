"""What `encode` leaves out of its sources: how much, why, and in a dry run which."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from statecache.corpus.walk import Reason
from statecache.progress import Reporter

KINDS_NAMED = 30


class Wording(NamedTuple):
    label: str  # after a count
    why: str  # after a path


REASONS: Mapping[Reason, Wording] = {
    "secret": Wording("with secrets", "it seems to hold a private key or credentials"),
    "link": Wording("linked", "it is a link, but not to a file that is read here"),
    "hidden": Wording("hidden", "it is hidden"),
    "gitignore": Wording("ignored by git", "git ignores it"),
    "pattern": Wording("excluded", "--exclude or --include leaves it out"),
    "kind": Wording("of other kinds", "its kind is not read"),
    "special": Wording("special", "it is a pipe, a socket or a device"),
    "empty": Wording("empty", "it holds no text"),
}
_UNWANTED = ("hidden", "gitignore", "pattern")  # excluded on purpose


class LeftOutPath(msgspec.Struct):
    root: str
    path: str  # a folder's may end with a slash
    reason: Reason


class LeftOut(msgspec.Struct):
    reasons: dict[Reason, int]  # a folder counts as one
    kinds: dict[str, int]  # those of the reason `kind`, by suffix, the commonest first
    paths: list[LeftOutPath] | None  # in a dry run


class LeftOutCounter:
    def __init__(self, reporter: Reporter, *, dry_run: bool) -> None:
        self._reporter, self.lists_paths = reporter, dry_run
        self._paths: list[LeftOutPath] = []
        self.counts = Counter[str]()  # by reason, but for `kind` by suffix

    def add(self, root: Path, reasons: Mapping[str, Reason]) -> Counter[str]:
        """Returns the counts of these paths alone."""
        counts = Counter(_suffix(path) if it == "kind" else it for path, it in reasons.items())
        self.counts.update(counts)
        if self.lists_paths:
            self._paths += (LeftOutPath(str(root), *each) for each in reasons.items())
        return counts

    def report_evicted(self, root: Path, path: str, reason: Reason) -> None:
        if reason in ("secret", "link", "gitignore"):  # the user asked for the others
            self._reporter.warn(
                f"{root / path} {'would leave' if self.lists_paths else 'has left'} the store, as "
                f"{REASONS[reason].why}: to have it read, give `encode` that very path"
            )

    def report_kinds(self) -> None:
        if kinds := [f"{count:,} {suffix}" for suffix, count in self._kinds().items()]:
            rest = f" and {len(kinds) - KINDS_NAMED:,} more kinds" * (len(kinds) > KINDS_NAMED)
            named = ", ".join(kinds[:KINDS_NAMED])
            self._reporter.note(f"skipped kinds of file that are not read: {named}{rest}")

    def count_ignored(self) -> int:
        return sum(count for key, count in self.counts.items() if key not in _UNWANTED)

    def result(self) -> LeftOut:
        kinds = self._kinds()
        counts = self.counts + Counter(kind=sum(kinds.values()))
        paths = sorted(self._paths, key=lambda it: (it.root, it.path)) if self.lists_paths else None
        return LeftOut(
            {reason: counts[reason] for reason in REASONS if counts[reason]}, kinds, paths
        )

    def _kinds(self) -> dict[str, int]:
        kinds = ((key, count) for key, count in self.counts.items() if key not in REASONS)
        return dict(sorted(kinds, key=lambda kind: (-kind[1], kind[0])))


def _suffix(path: str) -> str:
    name = path.rpartition("/")[2].lower()
    if name.startswith("~$"):  # an office program's mark that a document is open
        return "~$*"
    return "".join(Path(name).suffixes[-2 if name.endswith(".gz") else -1 :]) or "."
