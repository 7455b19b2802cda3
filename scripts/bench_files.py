"""How `encode` scales with the number of files, and what a night with nothing to do costs.

python scripts/bench_files.py

The runs store no states and no vectors, so that the model's own time hides nothing.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from random import Random
from typing import NamedTuple

from statecache.measure.sample import SAMPLE_CORPUS

SIZES = (10_000, 100_000)
FILES_IN_A_FOLDER, WORDS_IN_A_FILE = 100, 20
TURNS = 7


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


def cost_of(*command: object) -> Cost:
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return Cost(time.perf_counter() - started, 1024 * usage.ru_maxrss)


def write_tree(root: Path, files: int) -> None:
    rng = Random(0)
    words = [word for file in sorted(SAMPLE_CORPUS.iterdir()) for word in file.read_text().split()]
    for number in range(files):
        folder = root / str(number // FILES_IN_A_FOLDER)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.txt").write_text(" ".join(rng.choices(words, k=WORDS_IN_A_FILE)))
    (root / ".gitignore").write_text("*.log\nbuild/\n")


def measure(files: int) -> tuple[Cost, Cost, float]:
    """The first run; an idle one; and an idle one against `find`, taking turns."""
    with tempfile.TemporaryDirectory() as scratch:
        write_tree(docs := Path(scratch, "docs"), files)
        encode = (sys.executable, "-m", "statecache", "encode", "-q", "--store", f"{scratch}/store")
        first = cost_of(*encode, docs, "--embedder=none", "--codec=int8", "--max-state-size=0")
        find = ("find", docs, "-printf", "%s\n")
        turns = [(cost_of(*encode), cost_of(*find)) for _ in range(TURNS)]
    idle = sorted(ours for ours, _ in turns)[TURNS // 2]
    return first, idle, statistics.median(ours.seconds / theirs.seconds for ours, theirs in turns)


def main() -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every command would compile itself
    measure(10)  # fills the user's cache
    print(
        "| files | first run, s | its peak, MB | idle run, s | its peak, MB | idle against `find` |"
    )
    print("|---" * 6 + "|")
    for files in SIZES:
        *costs, ratio = measure(files)
        cells = (f"{cost.seconds:.2f} | {cost.peak_bytes / 1e6:.0f}" for cost in costs)
        print(f"| {files:,} | {' | '.join(cells)} | {ratio:.1f} |", flush=True)


if __name__ == "__main__":
    main()
