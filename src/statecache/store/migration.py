"""From a store's earlier format to this one. Readers take either as it is; a writer migrates."""

from statecache.store.catalog import FORMAT, Catalog
from statecache.store.words import Words

_TO_FORMAT_2 = (
    "REINDEX",  # `repair` migrates first, and a damaged index must not stop it
    "ALTER TABLE texts ADD COLUMN labels TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE chunks ADD COLUMN heading TEXT",
    "ALTER TABLE chunks ADD COLUMN lead_chars INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE sources DROP COLUMN text_field",
    "ALTER TABLE folders DROP COLUMN ignored",
    "ALTER TABLE folders ADD COLUMN left_out TEXT",
    "ALTER TABLE files ADD COLUMN read_as TEXT",  # which has the next `encode` read each again
    "ALTER TABLE files ADD COLUMN has_secret INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE files ADD COLUMN bookmark TEXT",
    "UPDATE folders SET fingerprint = NULL",
    "CREATE TABLE named (path BLOB PRIMARY KEY)",
    "INSERT INTO named SELECT path FROM sources WHERE path != root AND substr(path, 1, 1) = x'2f'",
    "DROP TABLE words",
    """CREATE VIRTUAL TABLE words USING fts5 (
        terms, content = '', tokenize = "porter unicode61 categories 'L* N* Co Mc Mn'"
    )""",
)


def migrate(catalog: Catalog) -> bool:
    """Returns whether there was need. Texts, ids, vectors and states stay as they are.

    It works on a copy, so that readers go on meanwhile, and a kill leaves the earlier format whole.
    """
    if catalog.format in (0, FORMAT):
        return False
    with Catalog.private(catalog.path) as copy:
        copy.copy_from(catalog)
        with copy.transaction():
            for statement in _TO_FORMAT_2:
                copy.execute(statement)
            Words(copy).rebuild()
            copy.set_fact("has_old_chunks", True)
            copy.set_fact("has_old_states", True)  # whose precision is not known
            copy.set_fact("verified", None)  # so that `encode` reads the embedder's settings
            copy.set_fact("must_scrub", True)  # the `rm` of format 1 left words behind
            copy.execute(f"PRAGMA user_version = {FORMAT}")
        catalog.copy_from(copy)
    return True
