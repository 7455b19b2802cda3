"""The Python API. The commands and the servers go through it too."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Self

from statecache.config import Choices, Settings
from statecache.errors import UsageError
from statecache.files import as_paths
from statecache.pipeline.answer import Answer, Found
from statecache.pipeline.question import check_question
from statecache.progress import SILENT, Reporter
from statecache.store.location import locate, named_store, require_own

if TYPE_CHECKING:
    from statecache.model.state import State
    from statecache.pipeline.encode import Encoded
    from statecache.pipeline.loaded import Keeper
    from statecache.pipeline.status import Status

StrPath = str | os.PathLike[str]


def encode(
    paths: StrPath | Iterable[StrPath] = (),
    store: StrPath | None = None,
    *,
    rebuild: bool = False,
    dry_run: bool = False,
    config: StrPath | None = None,
    reporter: Reporter = SILENT,
    **settings: Any,
) -> "Encoded":
    """Add `paths` to the store's sources, and bring it up to date with all of them.

    `settings` are those of docs/settings.md. Files that could not be read are in the result.
    """
    from statecache.pipeline import encode as pipeline

    folder, choices = locate(store, config, settings, reporter.warn)
    if not named_store(store):
        require_own(folder)
    named = as_paths([paths] if isinstance(paths, str | os.PathLike) else paths)
    options = pipeline.Options.of(choices, rebuild=rebuild, dry_run=dry_run)
    return pipeline.encode(folder, named, choices, reporter, options)


def open_store(
    store: StrPath | None = None,
    *,
    config: StrPath | None = None,
    reporter: Reporter = SILENT,
    **settings: Any,
) -> "StateCache":
    """Open `store`, or else the nearest one. `settings` hold for every question."""
    from statecache.pipeline.loaded import Keeper

    folder, choices = locate(store, config, settings, reporter.warn)
    keeper = Keeper(folder, choices, many=True)
    with keeper.turn(reporter):  # so that a missing store, or other settings than its own, fail now
        return StateCache(keeper, choices, reporter)


class StateCache:
    """An open store, from `open_store`. It keeps its model loaded, and sees every new commit.

    Threads may share it. Their questions are then read together, and none affects another's answer.
    A method's `options` are settings for that question alone, such as `k=3`.
    """

    def __init__(self, keeper: "Keeper", choices: Choices, reporter: Reporter) -> None:
        self._keeper, self._choices, self._reporter = keeper, choices, reporter
        self.folder = keeper.folder

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of the store and the model. A later question would load them again."""
        self._keeper.release()

    def using(self, reporter: Reporter | None = None, **options: Any) -> "StateCache":
        """The same store and model, with other defaults or another reporter."""
        choices = self._choices.for_question(options)
        return StateCache(self._keeper, choices, reporter or self._reporter)

    def load(self, *, chunks: Sequence[str] = (), **options: Any) -> Settings:
        """Load now what such a `query` needs, and return the settings that it would have."""
        with self._keeper.turn(self._reporter) as loaded:
            return loaded.answerer(self._choices.for_question(options), chunks).settings

    def search(self, question: str, **options: Any) -> Found:
        """The chunks that best match `question`. It loads no language model."""
        check_question(question)
        with self._keeper.turn(self._reporter) as loaded:
            return loaded.searcher(self._choices.for_question(options)).search(question)

    def query(
        self,
        question: str,
        *,
        chunks: Sequence[str] = (),
        trace: bool = False,
        attribute: bool = False,
        on_text: Callable[[str], None] | None = None,
        cancel: threading.Event | None = None,
        **options: Any,
    ) -> Answer:
        """Answer from the chunks that are retrieved, or from those whose ids are given.

        `on_text` is given each new piece of the answer. It holds up other threads' questions, and
        must ask none itself. Setting `cancel` ends the work with a `CancelledError`.
        """
        check_question(question)
        with self._keeper.turn(self._reporter, cancel) as loaded:
            answerer = loaded.answerer(self._choices.for_question(options), chunks)
            return answerer.answer(question, trace=trace, attribute=attribute, on_text=on_text)

    def stream(self, question: str, **options: Any) -> Iterator[str | Answer]:
        """As `query`: the answer's text in pieces, then the `Answer`. Closing it stops the work."""
        if {"on_text", "cancel"} & options.keys():
            raise UsageError("a stream is read and closed: leave out on_text and cancel")
        pieces, cancel = SimpleQueue[str | None](), threading.Event()
        with ThreadPoolExecutor(1) as thread:
            answer = thread.submit(
                self.query, question, on_text=pieces.put, cancel=cancel, **options
            )
            answer.add_done_callback(lambda _: pieces.put(None))
            try:
                yield from iter(pieces.get, None)
                yield answer.result()
            finally:
                cancel.set()

    def compose(
        self, chunks: Sequence[str], relevance: Sequence[float] | None = None, **options: Any
    ) -> "State":
        """The model's memory after the chunks of these ids, the most relevant last."""
        with self._keeper.turn(self._reporter) as loaded:
            return loaded.answerer(self._choices.for_question(options), chunks).composed(relevance)

    def status(self) -> "Status":
        from statecache.pipeline.status import status

        return status(self.folder, self._reporter)
