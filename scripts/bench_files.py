"""How `encode` scales with the number of files, and what a run with nothing to do costs.

The runs store no states and no vectors, so that the model's own time hides nothing.
"""

import statistics
import tempfile
from pathlib import Path

from statecache.eval.synthetic import random_texts
from statecache.eval.timing import STATECACHE, markdown_table, run

SIZES = (10_000, 100_000)
FILES_PER_FOLDER, WORDS_PER_FILE = 100, 20
ROUNDS = 7
TEXT_ONLY = ("--model=builtin", "--embedder=none", "--codec=int8", "--max-state-size=0")


def measure(files: int) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        docs = Path(scratch, "docs")
        for number, text in enumerate(random_texts(files, WORDS_PER_FILE)):
            (folder := docs / str(number // FILES_PER_FOLDER)).mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.txt").write_text(text)
        (docs / ".gitignore").write_text("*.log\nbuild/\n")
        encode = (*STATECACHE, "encode", "-q", "--store", f"{scratch}/store")
        first = run(*encode, docs, *TEXT_ONLY)
        rounds = [(run(*encode), run("find", docs, "-printf", "%s\n")) for _ in range(ROUNDS)]
    idle = sorted(ours for ours, _ in rounds)[ROUNDS // 2]
    ratio = statistics.median(ours.seconds / find.seconds for ours, find in rounds)
    costs = (f"{it.seconds:.2f} | {it.peak_bytes / 1e6:.0f}" for it in (first, idle))
    return [f"{files:,}", *costs, f"{ratio:.1f}"]


if __name__ == "__main__":
    measure(10)  # fills the user's cache
    costs = ("first run, s", "its peak, MB", "idle run, s", "its peak, MB")
    print(markdown_table(["files", *costs, "idle against `find`"], map(measure, SIZES)))
