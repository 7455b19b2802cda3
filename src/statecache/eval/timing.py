"""What a command costs in time and memory, and the median of repeated figures."""

import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from statecache.errors import StatecacheError

STATECACHE = (sys.executable, "-m", "statecache")

# A child's peak memory counts from its parent's, so a small process stands between.
_GO_BETWEEN = """
import resource, subprocess, sys, time
started = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
sys.exit(bool(status))
"""


class Sample(msgspec.Struct):
    median: float
    least: float
    most: float

    @classmethod
    def of(cls, values: Collection[float]) -> "Sample":
        return cls(statistics.median(values), min(values), max(values))


def spread(values: Collection[float], digits: int = 0) -> str:
    """The median, and the range."""
    figures = msgspec.structs.astuple(Sample.of(values))
    return "{} ({} to {})".format(*(f"{figure:,.{digits}f}" for figure in figures))


class Ran(NamedTuple):
    stdout: str
    seconds: float  # from start to exit


class Cost(NamedTuple):
    seconds: float  # from start to exit
    peak_bytes: int  # of resident memory, mapped files included


def run(*command: object, stdin: str = "", through: Sequence[str] = ()) -> Ran:
    """`through` is a program that is given the command, and fails if that does."""
    words, started = [*map(str, command)], time.perf_counter()
    done = subprocess.run([*through, *words], input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise StatecacheError(f"`{shlex.join(words)}` failed: {done.stderr.strip()}")
    return Ran(done.stdout, time.perf_counter() - started)


def cost_of(*command: object) -> Cost:
    seconds, peak_bytes = run(*command, through=(sys.executable, "-c", _GO_BETWEEN)).stdout.split()
    return Cost(float(seconds), int(peak_bytes))
