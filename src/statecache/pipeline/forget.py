"""`rm`: forget sources. Their files are not touched."""

from collections.abc import Sequence
from pathlib import Path

from statecache.corpus.walk import absolute
from statecache.errors import InputError
from statecache.progress import Reporter
from statecache.store.store import Store, require_store


def forget(folder: Path, paths: Sequence[Path], reporter: Reporter) -> int:
    """Returns the number of documents that went."""
    require_store(folder)
    with Store.writing(folder, reporter.warn) as store:
        with store.transaction():
            source_by_path = {source.path: source for source in store.documents.sources()}
            removed = 0
            for path in map(absolute, paths):
                if path not in source_by_path:
                    raise InputError(f"{path} is not a source: `statecache status` lists them")
                removed += store.documents.remove_source(source_by_path[path])
            store.documents.remove_unused_texts()
        store.shards.tidy()
        store.vectors.write_indexes()
    return removed
