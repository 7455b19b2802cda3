"""Keeping a store's model and embedder in memory, for questions with any settings."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from cachetools import LRUCache

from statecache.config import Choices
from statecache.pipeline.search import Searcher
from statecache.pipeline.setup import Setup
from statecache.pipeline.turns import Turns
from statecache.progress import SILENT, Reporter
from statecache.store.store import Store

if TYPE_CHECKING:
    from statecache.pipeline.query import Answerer
    from statecache.pipeline.states import States

KEPT_VARIANTS = 16  # combinations of settings, whose searchers and answerers hold nothing large


class Keeper:
    """Hands out turns at the store in `folder`, and opens it anew once it has become another."""

    def __init__(self, folder: Path, choices: Choices, many: bool) -> None:
        """`many` trades a slower start, and memory for states, for quicker answers."""
        self.folder, self._choices, self._many = folder.absolute(), choices, many
        self._turns = Turns()
        self._loaded: Loaded | None = None

    @contextmanager
    def turn(self, reporter: Reporter, cancel: threading.Event | None = None) -> Iterator["Loaded"]:
        with self._turns.taken(reporter, cancel):
            if not (self._loaded and self._loaded.follow(self.folder, reporter)):
                self._loaded = None  # first, so that two models are not held for long
                self._loaded = Loaded(self.folder, self._choices, self._turns, self._many)
                self._loaded.follow(self.folder, reporter)
            yield self._loaded

    def release(self) -> None:
        with self._turns.taken(SILENT):
            self._loaded = None


class Loaded:
    def __init__(self, folder: Path, choices: Choices, turns: Turns, many: bool) -> None:
        self._turns, self._many, stack = turns, many, ExitStack()
        self._store = stack.enter_context(Store.reading(folder, turns.warn))
        weakref.finalize(self, stack.close)  # so a question that is under way keeps it open
        self._setup = Setup(self._store, choices)
        self._warned: tuple[int, Reporter] | None = None  # at which commit, and whom
        self._states: States | None = None
        self._searchers = LRUCache[str, Searcher](KEPT_VARIANTS)
        self._answerers = LRUCache[str, "Answerer"](KEPT_VARIANTS)

    def follow(self, folder: Path, reporter: Reporter) -> bool:
        """Take note of new commits. False after a rebuild, or if `folder` is now another store."""
        store = self._store
        if not store.catalog.is_at(folder):
            return False
        with store.catalog.transaction():
            makeup, changed_ns = store.makeup_now(), store.catalog.changed_ns()
        if (changed_ns, reporter) != self._warned:  # they are cheap to make, and warn as they start
            self._searchers.clear()
            self._answerers.clear()
            self._warned = changed_ns, reporter
        return makeup == self._setup.makeup

    def searcher(self, choices: Choices) -> Searcher:
        if (key := repr(choices)) not in self._searchers:
            setup = self._setup.varied(choices)
            self._searchers[key] = Searcher(setup, setup.chosen, self._turns, many=self._many)
        return self._searchers[key]

    def answerer(self, choices: Choices, chunk_ids: Sequence[str]) -> "Answerer":
        from statecache.pipeline.query import Answerer  # `search` needs no model

        chunk_ids = (chunk_ids,) if isinstance(chunk_ids, str) else tuple(chunk_ids)
        if (key := repr((choices, chunk_ids))) not in self._answerers:
            setup = self._setup.varied(choices)
            answerer = Answerer(setup, self._turns, chunk_ids, many=self._many, states=self._states)
            self._answerers[key], self._states = answerer, answerer.states
            setup.reader.engine.pause = self._turns.pause
        return self._answerers[key]
