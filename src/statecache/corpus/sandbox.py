"""Readers run in a process of their own, so that one which swells, aborts or hangs costs a file.

It guards against accidents, and is no barrier to code that a file might get a parser to run.
"""

import gc
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from statecache.corpus.contents import Contents, Document, Problem
from statecache.corpus.readers import Kind, read_file
from statecache.progress import human_bytes

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

MB = 10**6
POLL_S = 0.1
BATCH_ITEMS, BATCH_CHARS = 256, MB
STALL_FACTOR = 4  # a reader that is blocked uses no processor time, so the clock is heeded too


class Limits(NamedTuple):
    memory_bytes: int
    processor_s: float
    text_chars: int

    @classmethod
    def for_file(cls, size: int) -> "Limits":
        """Deflate packs up to 1,000 to 1, and what people write seldom more than 50 to 1."""
        return cls(
            min(500 * MB + 200 * size, 8000 * MB),
            min(30 + 60 * size / MB, 3600),
            max(10 * MB, 200 * size),
        )


class Job(NamedTuple):
    path: Path
    kind: Kind
    text_field: str
    encoding: str | None
    skip: int = 0  # so many documents, but none of the problems among them


class ReaderFailed(Exception):
    """The message is the file's problem."""


class GaveUp(Exception):
    """The caller would wait no longer."""


class _Batch(NamedTuple):
    items: list[Document | Problem]
    is_last: bool = False
    error: Exception | None = None


class Sandbox:
    """The process is forked when first needed, and again after a file has ended it."""

    def __init__(self) -> None:
        self._pid, self._is_busy = 0, False
        self._pipe: Connection

    def read(self, job: Job, give_up: Callable[[float], bool] = lambda waited_s: False) -> Contents:
        """As `read_file`. `give_up` is asked often, with the time since a document came."""
        limits = Limits.for_file(job.path.stat().st_size)
        if self._is_busy:  # with a file whose rest nobody wants
            self.close()
        if not self._pid:
            self._fork()
        self._is_busy = True
        self._pipe.send((job, limits))
        since = time.monotonic()
        while self._is_busy:
            items, is_last, error = self._receive(limits, since, give_up)
            self._is_busy = not is_last or error is not None
            yield from items
            if error:
                raise error
            if any(isinstance(item, Document) for item in items):
                since = time.monotonic()

    def close(self) -> None:
        if self._pid:
            self._end()

    def _receive(self, limits: Limits, since: float, give_up: Callable[[float], bool]) -> _Batch:
        too_slow = f"it takes over {limits.processor_s:,.0f} s to read"
        while True:
            if give_up(waited_s := time.monotonic() - since):
                self.close()
                raise GaveUp
            if self._pipe.poll(POLL_S):
                break
            if waited_s > STALL_FACTOR * limits.processor_s:
                self.close()
                raise _failure(too_slow)
        try:
            return self._pipe.recv()
        except MemoryError:
            self.close()
            raise _failure("its text does not fit in memory") from None
        except (EOFError, OSError):
            if self._end() == -signal.SIGPROF:
                raise _failure(too_slow) from None
            # Libraries in C and Rust abort when they are refused memory.
            raise _failure(f"its reader crashed, or {_ran_out_of_memory(limits)}") from None

    def _fork(self) -> None:
        from multiprocessing.connection import Pipe

        self._pipe, theirs = Pipe()
        with theirs:
            if not (pid := os.fork()):
                _serve(theirs)
        self._pid = pid

    def _end(self) -> int:
        pid, self._pid, self._is_busy = self._pid, 0, False
        self._pipe.close()
        with suppress(ProcessLookupError, ChildProcessError):  # the program may reap for itself
            os.kill(pid, signal.SIGKILL)
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return 0


def _failure(cause: str) -> ReaderFailed:
    return ReaderFailed(f"{cause}; split it, save it again, or exclude it")


def _ran_out_of_memory(limits: Limits) -> str:
    return f"ran out of memory (the limit for its size is {human_bytes(limits.memory_bytes)})"


def _serve(pipe: "Connection") -> NoReturn:
    try:
        _detach(pipe.fileno())
        while True:
            job, limits = pipe.recv()
            _set_limits(limits)
            for batch in _batches(job, limits):
                pipe.send(batch)
    finally:
        os._exit(1)


def _detach(keep: int) -> None:
    """From the parent's lock, catalog, terminal and signals."""
    gc.freeze()  # or collecting the parent's objects could close what is then ours
    os.closerange(0, keep)
    os.closerange(keep + 1, os.sysconf("SC_OPEN_MAX"))
    for _ in range(3):
        os.open(os.devnull, os.O_RDWR)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # a progress bar's may be locked
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # each would take its share of the memory
    with suppress(OSError):  # under a container's cap, the kernel is to end this process first
        Path("/proc/self/oom_score_adj").write_text("1000")


def _set_limits(limits: Limits) -> None:
    import resource

    signal.setitimer(signal.ITIMER_PROF, limits.processor_s)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(FileNotFoundError):  # only Linux tells, and only Linux heeds the limit
        held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        soft = held + limits.memory_bytes
        soft = soft if hard == resource.RLIM_INFINITY else min(soft, hard)
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _batches(job: Job, limits: Limits) -> Iterator[_Batch]:
    """A message for each row would take longer than reading it."""
    items: list[Document | Problem] = []
    chars, began, error = 0, time.monotonic(), None
    try:
        for item in _within(limits, job):
            if len(items) >= BATCH_ITEMS or chars > BATCH_CHARS or time.monotonic() > began + 1:
                yield _Batch(items)
                items, chars, began = [], 0, time.monotonic()
            items.append(item)
            chars += len(item.text) if isinstance(item, Document) else 0
    except (OSError, ModuleNotFoundError, ReaderFailed) as raised:
        error = raised
    except MemoryError:
        error = _failure(f"its reader {_ran_out_of_memory(limits)}")
    except Exception as raised:
        error = _failure(f"its reader failed ({type(raised).__name__}: {str(raised)[:120]!a})")
    yield _Batch(items, True, error)


def _within(limits: Limits, job: Job) -> Contents:
    chars = documents = 0
    for item in read_file(job.path, job.kind, job.text_field, encoding=job.encoding):
        if isinstance(item, Document):
            if (chars := chars + len(item.text) + len(item.metadata or "")) > limits.text_chars:
                limit = f"{limits.text_chars:,} characters"
                raise _failure(f"it swells to over {limit}, the limit for its size")
            if (documents := documents + 1) <= job.skip:
                continue
            item.text.encode()  # half a surrogate pair would stop the tokenizer
        yield item
