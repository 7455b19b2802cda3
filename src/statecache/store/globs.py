"""Which files a glob means, for `--path`, `--exclude`, `ls` and `rm`.

Globs are fnmatch's, so * also matches /. They are relative to the folder that was encoded.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from statecache.store.catalog import Tables

if TYPE_CHECKING:
    from statecache.arrays import Ids


class Subset(NamedTuple):
    """A part of a store, by its ids. One of its texts may also occur in other files."""

    files: set[int]
    texts: "Ids"  # rising


def has_wildcards(glob: str) -> bool:
    return bool(re.search(r"[*?\[]", glob))


class Globs(Tables):
    def subset(self, path: str | None, exclude: Sequence[str] = ()) -> Subset:
        import numpy as np

        files = self.fnmatching("*") if path is None or path in (".", "./") else self.files(path)
        files.difference_update(*(self.files(glob, excluding=True) for glob in exclude))
        sql = "SELECT text_id AS id FROM json_each(?) CROSS JOIN chunks ON file_id = value"
        texts = self._catalog.ids(sql, json.dumps(sorted(files)))
        return Subset(files, np.flatnonzero(np.bincount(texts)))

    def files(self, glob: str, *, excluding: bool = False) -> set[int]:
        """A glob that matches nothing may begin with the encoded folder, as in a shell."""
        if found := self.below_roots(glob, excluding=excluding):
            return found
        for source_id, root in self._catalog.rows("SELECT id, root FROM sources"):
            if below := _below(os.fsdecode(root), glob):
                found |= self.below_roots(f"./{below}", source_id, excluding=excluding)
        return found

    def below_roots(
        self, glob: str, source_id: int | None = None, *, excluding: bool = False
    ) -> set[int]:
        """A folder stands for all that is in it."""
        spellings = _spellings(glob, excluding)
        return {id for each in spellings for id in self.fnmatching(each, source_id)}

    def fnmatching(self, glob: str, source_id: int | None = None) -> set[int]:
        """The files whose own path matches."""
        loose = re.sub(r"\[.*]|[\[?]", "*", glob, flags=re.DOTALL)  # GLOB shares only *
        sql = """
            SELECT id FROM files WHERE (?3 ISNULL OR source_id = ?3)
            AND CAST(path AS TEXT) GLOB CAST(?1 AS TEXT) AND (?1 = ?2 OR fnmatch(path, ?2))"""
        return set(self._catalog.column(sql, os.fsencode(loose), os.fsencode(glob), source_id))

    def why_unmatched(self, glob: str) -> str:
        """Advice for a glob that matches no file."""
        bare = glob.removeprefix("./").rstrip("/")
        below = bare.partition("/")[2]
        for meant in (bare, f"{bare}/*", f"*/{bare}", f"*/{bare}/*", below, f"{below}/*"):
            if meant.strip("*/") and self.fnmatching(meant):
                return f"did you mean '{meant}'?"
        return "paths are relative to the encoded folder, and `statecache ls` lists them"


def _spellings(glob: str, excluding: bool) -> Iterator[str]:
    """As fnmatch needs them. `excluding` adds what the same pattern would keep out of `encode`."""
    bare = re.sub(r"^\./|/+$", "", glob)
    stems = [bare]
    if excluding:
        stems += [bare.removeprefix("/").replace("**/", "")]
        stems += [f"*/{bare}"] if "/" not in glob.rstrip("/") else []
    for stem in filter(None, dict.fromkeys(stems)):
        if not glob.endswith("/"):
            yield stem
        if excluding or glob.endswith("/") or not has_wildcards(stem):  # *.js is not node.js/
            yield f"{stem}/*"


def _below(root: str, glob: str) -> str | None:
    """The rest of `glob`, if it begins with `root` or with its last folders."""
    names, glob = root.split("/"), glob.removeprefix("./")
    for start in range(len(names)):
        folder = "/".join(names[start:]) + "/"
        if f"{glob}/".startswith(folder) and folder != "/":
            return glob[len(folder) :] or "*"
    return None
