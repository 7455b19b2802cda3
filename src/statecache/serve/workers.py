"""The threads that questions run on, and the queue before them."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from statecache.serve.bodies import RequestError

Result = TypeVar("Result")

MAX_CONCURRENT = 8  # which share the model's passes, and each hold a state
MAX_QUEUED = 64


class Workers:
    """Call its methods on the event loop."""

    def __init__(self) -> None:
        self._threads, self.pending = ThreadPoolExecutor(MAX_CONCURRENT), 0

    def start(self, work: Callable[[threading.Event], Result]) -> "asyncio.Future[Result]":
        """Cancelling the result takes `work` out of the queue, or sets its event."""
        if self.pending >= MAX_CONCURRENT + MAX_QUEUED:
            raise RequestError(503, "busy", f"{MAX_QUEUED} requests are waiting already: try again")
        cancel, loop = threading.Event(), asyncio.get_running_loop()
        running = self._threads.submit(work, cancel)
        self.pending += 1
        running.add_done_callback(lambda _: loop.call_soon_threadsafe(self._count_done))
        result = asyncio.wrap_future(running)
        result.add_done_callback(lambda _: cancel.set())
        return result

    async def run(self, request: Request, work: Callable[[threading.Event], Result]) -> Result:
        result = self.start(work)
        try:
            return await unless_hung_up(request, result)
        finally:
            result.cancel()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _count_done(self) -> None:
        self.pending -= 1


async def unless_hung_up(request: Request, result: "asyncio.Future[Result]") -> Result:
    async def hanging_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    watcher = asyncio.ensure_future(hanging_up())
    try:
        either: list[asyncio.Future[Any]] = [watcher, result]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    finally:
        watcher.cancel()
    if not result.done():
        raise ClientDisconnect
    return result.result()
