"""Search for exact names, such as max_state_size, --dry-run, 1.2.10 and E1042.

The full-text index knows only a name's parts. It finds the texts that have those in a row, and
their own characters decide.
"""

import json
import re
from collections import Counter

from statecache.store.catalog import Catalog
from statecache.store.ids import Ids
from statecache.store.words import indexed_text

MOST_NAMES = 8  # of one question
READ_TEXTS = 5_000  # for each name

_CANDIDATE = re.compile(r"[\w.-]+", re.ASCII)
_NAME = re.compile(
    r"^--?[a-z]"  # a flag
    r"|[a-z\d]_+[a-z\d]"  # an identifier
    r"|\d\.\d|\w\w\.\w"  # a version, a file or an attribute, but not "e.g."
    r"|[a-z]-?\d{3}",  # an error's code
    re.IGNORECASE,
)


def names_in(question: str) -> list[str]:
    words = (word.rstrip(".-").lstrip(".") for word in _CANDIDATE.findall(question))
    return [*dict.fromkeys(filter(_NAME.search, words))][:MOST_NAMES]


def texts_naming(catalog: Catalog, question: str, among: Ids | None) -> list[int]:
    """Those that hold the most of the question's names whole, and at least one."""
    held = Counter(id for name in names_in(question) for id in _holders(catalog, name, among))
    most = max(held.values(), default=0)
    return [text_id for text_id, count in held.items() if count == most]


def _holders(catalog: Catalog, name: str, among: Ids | None) -> list[int]:
    sql = f"""
        SELECT id, {indexed_text(catalog)} FROM words CROSS JOIN texts ON id = words.rowid
        WHERE words MATCH ?1
        AND (?2 IS NULL OR +words.rowid IN (SELECT value FROM json_each(?2))) LIMIT ?3"""
    version = re.fullmatch(r"[vV]?(\d+\.\d.*)", name)  # is written with a v, and without
    spellings = [version[1], f"v{version[1]}"] if version else [name]
    phrases = " OR ".join(f'"{spelling}"' for spelling in spellings)
    ids = None if among is None else json.dumps(among.tolist())
    is_held = re.compile("|".join(map(_whole, spellings)), re.ASCII).search
    return [id for id, text in catalog.execute(sql, phrases, ids, READ_TEXTS) if is_held(text)]


def _whole(name: str) -> str:
    """A pattern that no longer name matches: 1.2.10 is not in 1.2.10.3, but is in 1.2.10-beta."""
    is_short_flag = len(name) == 2
    spelt = re.escape(name).replace("_", r"\\?_")  # as Markdown may escape it
    spelt = spelt if is_short_flag else f"(?i:{spelt})"
    if "-" in name:
        return rf"(?<![\w-]){spelt}(?!-?\w)"
    return rf"(?<!\w)(?<!\d\.){spelt}(?!\w|\.\d)"
