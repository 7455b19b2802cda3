"""Scheduling questions from several threads, so that their forward passes are batched.

One thread runs at a time, and yields whenever it waits for the model. So nothing else needs a lock,
and the engine can read all the waiting threads' tokens in one pass.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from statecache.errors import CancelledError, UsageError
from statecache.progress import SILENT, Reporter


class Scheduler(Reporter):
    """A FIFO queue. As a reporter, it forwards messages to the running question."""

    def __init__(self) -> None:
        self._guard, self._queue = threading.Lock(), deque[threading.Lock]()
        self._reporter, self._cancel = SILENT, threading.Event()
        self._holder: threading.Thread | None = None

    @contextmanager
    def taken(self, reporter: Reporter, cancel: threading.Event | None = None) -> Iterator[None]:
        """Once `cancel` is set, the question ends at its next pause."""
        if self._holder is threading.current_thread():
            raise UsageError("a question was asked from within another: ask it afterwards")
        place = threading.Lock()
        try:
            self._wait(place, reporter, cancel or threading.Event())
            yield
        finally:
            self._leave(place)

    def pause(self) -> None:
        """Let every other question have a turn."""
        place, reporter, cancel = self._queue[0], self._reporter, self._cancel
        self._leave(place)
        self._wait(place, reporter, cancel)

    def note(self, message: str) -> None:
        self._reporter.note(message)

    def warn(self, message: str) -> None:
        self._reporter.warn(message)

    def _wait(self, place: threading.Lock, reporter: Reporter, cancel: threading.Event) -> None:
        """A place in the queue is a lock, which is released when it reaches the front."""
        with self._guard:
            place.acquire(blocking=False)
            self._queue.append(place)
            if len(self._queue) == 1:
                place.release()
        place.acquire()
        self._holder, self._reporter, self._cancel = threading.current_thread(), reporter, cancel
        if cancel.is_set():
            raise CancelledError("the question was cancelled")

    def _leave(self, place: threading.Lock) -> None:
        """This also handles a thread that was interrupted while it waited."""
        with self._guard:
            if place in self._queue:
                was_first = self._queue[0] is place
                self._queue.remove(place)
                self._holder = None if was_first else self._holder
                if was_first and self._queue:
                    self._queue[0].release()
