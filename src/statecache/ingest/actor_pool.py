"""Jobs on Ray actors: a bounded number in flight, and none lost with an actor."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from statecache.errors import ClusterError, StatecacheError
from statecache.ingest.budget import Budget
from statecache.progress import Reporter

JOBS_PER_ACTOR = 2  # so that it computes one while the other is transferred
DEATHS_PER_ACTOR = 3  # with no job done between them, before the run gives up
RESULT_TIMEOUT_S = 120.0  # with no result; then it warns, or stops if the time has run out

Start = Callable[[], tuple[Any, Any]]  # gives a new actor, and the call that makes it ready


class Pool:
    """Work begins with the first actor that is ready, as a busy cluster may never start all."""

    def __init__(self, start: Start, size: int, budget: Budget, reporter: Reporter) -> None:
        self._start, self._size, self._budget, self._reporter = start, size, budget, reporter
        self._actors: set[Any] = set()
        self._starting: dict[Any, Any] = {}  # by call, the actor
        self._working: dict[Any, tuple[Any, Any]] = {}  # by call, the actor and its job
        self._free: deque[Any] = deque()  # an actor, once for each job that it has room for
        self._waiting: deque[Any] = deque()
        self._deaths, self._has_warned = 0, False
        for _ in range(size):
            self._start_actor()
        ray.wait(
            [*self._starting], timeout=RESULT_TIMEOUT_S
        )  # so that loading is not timed as work

    def map(self, jobs: Iterable[Any]) -> Iterator[Any]:
        """The items of every job's result, as they come."""
        jobs = iter(jobs)
        while True:
            self._waiting += islice(jobs, max(0, len(self._free) + 1 - len(self._waiting)))
            while self._waiting and self._free:
                actor, job = self._free.popleft(), self._waiting.popleft()
                self._working[actor.work.remote(job)] = actor, job
            if not (self._working or self._waiting):
                return
            calls = [*self._starting, *self._working]
            if finished := ray.wait(calls, timeout=RESULT_TIMEOUT_S)[0]:
                yield from self._collect(*finished)
            elif self._budget.is_spent():
                return
            elif not self._has_warned:
                self._reporter.warn("no worker answers: `ray status` shows if the cluster has room")
                self._has_warned = True

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def _start_actor(self) -> None:
        actor, call = self._start()
        self._actors.add(actor)
        self._starting[call] = actor

    def _collect(self, call: Any) -> list[Any]:
        actor, job = self._working.pop(call, None) or (self._starting.pop(call), None)
        try:
            result = ray.get(call)
        except RayTaskError as error:
            if isinstance(error.cause, StatecacheError):
                raise error.cause from None
            raise ClusterError(f"a worker failed: {error.cause!r}; --debug shows where") from error
        except RayError as error:
            self._waiting += [] if job is None else [job]
            self._replace(actor, error)
            return []
        if actor in self._actors:
            self._free += [actor] * (JOBS_PER_ACTOR if job is None else 1)
        if job is None:
            return []
        self._deaths = 0
        return result

    def _replace(self, actor: Any, error: RayError) -> None:
        if actor not in self._actors:  # its other job has reported this already
            return
        self._actors.remove(actor)
        self._free = deque(other for other in self._free if other != actor)
        ray.kill(actor)  # it may only be unreachable
        self._deaths += 1
        if self._deaths >= DEATHS_PER_ACTOR * self._size:
            reason = str(error).strip().splitlines()[-1]
            raise ClusterError(
                f"the workers keep dying ({reason}): check that every node has statecache and "
                "enough memory, or lower --workers"
            ) from error
        self._reporter.note("a worker was lost: its chunks go to another")
        self._start_actor()
