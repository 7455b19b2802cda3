"""How `encode` scales with the number of files, and what a night with nothing to do costs.

python scripts/bench_files.py

The runs store no states and no vectors, so that the model's own time hides nothing.
"""

import os
import statistics
import tempfile
from pathlib import Path
from random import Random

from statecache.eval.timing import STATECACHE, Cost, cost_of
from statecache.sample import sample_words

SIZES = (10_000, 100_000)
FILES_IN_A_FOLDER, WORDS_IN_A_FILE = 100, 20
TURNS = 7


def write_tree(root: Path, files: int) -> None:
    rng, words = Random(0), sample_words()
    for number in range(files):
        folder = root / str(number // FILES_IN_A_FOLDER)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.txt").write_text(" ".join(rng.choices(words, k=WORDS_IN_A_FILE)))
    (root / ".gitignore").write_text("*.log\nbuild/\n")


def measure(files: int) -> tuple[Cost, Cost, float]:
    """The first run; an idle one; and an idle one against `find`, taking turns."""
    with tempfile.TemporaryDirectory() as scratch:
        write_tree(docs := Path(scratch, "docs"), files)
        encode = (*STATECACHE, "encode", "-q", "--store", f"{scratch}/store")
        bare = "--model=builtin", "--embedder=none", "--codec=int8", "--max-state-size=0"
        first = cost_of(*encode, docs, *bare)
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
