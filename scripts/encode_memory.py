"""The peak memory of `statecache encode` as the corpus grows.

python scripts/encode_memory.py [OPTIONS FOR ENCODE]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random

from statecache.measure.sample import SAMPLE_CORPUS

# Chunks. The first run only fills the cache; the last makes an IVF file.
SIZES = (500, 500, 8_192, 24_576)
WORDS_PER_CHUNK = 20


def peak_megabytes(chunks: int) -> float:
    rng = Random(0)
    words = [word for file in sorted(SAMPLE_CORPUS.iterdir()) for word in file.read_text().split()]
    with tempfile.TemporaryDirectory() as scratch:
        with Path(scratch, "corpus.jsonl").open("w") as corpus:
            for _ in range(chunks):
                text = " ".join(rng.choices(words, k=WORDS_PER_CHUNK))
                corpus.write(json.dumps({"text": text}) + "\n")
        encode = ["encode", corpus.name, "--store", f"{scratch}/store", "-q", *sys.argv[1:]]
        process = subprocess.Popen([sys.executable, "-m", "statecache", *encode])
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("encode failed")
    return usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    peaks = [peak_megabytes(chunks) for chunks in SIZES][1:]
    print("| chunks | peak memory, MB | against the smallest |\n|---|---|---|")
    for chunks, peak in zip(SIZES[1:], peaks, strict=True):
        print(f"| {chunks:,} | {peak:.0f} | {peak / peaks[0]:.2f} |")


if __name__ == "__main__":
    main()
