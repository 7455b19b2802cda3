"""Many text ids at once, as rising arrays."""

import os
import re

import numpy as np
from numpy.typing import NDArray

from statecache.store.catalog import Catalog

Ids = NDArray[np.int64]


def select_ids(catalog: Catalog, sql: str, *parameters: object) -> Ids:
    """The column `id` of a query. It comes as one string, which spares a tuple for each row."""
    joined = catalog.value(f"SELECT group_concat(id) FROM ({sql})", *parameters)
    return np.fromstring(joined or "", np.int64, sep=",")


def texts_under(catalog: Catalog, path_glob: str) -> Ids:
    """Those of the files whose path matches, as fnmatch has it."""
    loose = re.sub(r"\[.*]|[\[?]", "*", path_glob, flags=re.DOTALL)  # GLOB agrees only about *
    sql = """
        SELECT text_id AS id FROM files CROSS JOIN chunks ON files.id = file_id
        WHERE CAST(path AS TEXT) GLOB CAST(?1 AS TEXT) AND (?1 = ?2 OR fnmatch(path, ?2))"""
    ids = select_ids(catalog, sql, os.fsencode(loose), os.fsencode(path_glob))
    return np.flatnonzero(np.bincount(ids))


def why_unmatched(catalog: Catalog, path_glob: str) -> str:
    """For one that no file's path matches: what may have been meant."""
    bare = path_glob.removeprefix("./").rstrip("/")
    below = bare.partition("/")[2]  # as the shell has it, with the encoded folder's own name
    for meant in (bare, f"{bare}/*", f"*/{bare}", f"*/{bare}/*", below, f"{below}/*"):
        if meant.strip("*/") and len(texts_under(catalog, meant)):
            return f"did you mean '{meant}'?"
    return "paths are relative to the encoded folder, and `statecache ls` lists them"
