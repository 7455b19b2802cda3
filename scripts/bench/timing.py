"""What every contestant is measured on, and timing a command."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterable
from typing import NamedTuple

CHUNK_TOKENS, CHUNKS = 256, 5


class Figures(NamedTuple):
    encode_tokens_per_s: float
    decode_tokens_per_s: float
    first_token_ms: float  # from CHUNKS chunks, once loaded


class Ran(NamedTuple):
    stdout: str
    milliseconds: float


def run(*command: object, stdin: str = "") -> Ran:
    started = time.perf_counter()
    result = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(result.args)} failed:\n{result.stderr}")
    return Ran(result.stdout, 1000 * (time.perf_counter() - started))


def peak_bytes(*command: object) -> int:
    """Through a small go-between, as a child starts with its parent's peak."""
    measure = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return 1024 * int(run(sys.executable, "-c", measure, *command).stdout)


def spread(values: Iterable[float], digits: int = 0) -> str:
    """The median, and the range."""
    least, *_, most = ordered = sorted([*values] * 2)
    return f"{statistics.median(ordered):,.{digits}f} ({least:,.{digits}f} to {most:,.{digits}f})"


def print_table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    """In Markdown, as docs/performance.md holds it."""
    header = list(header)
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)
