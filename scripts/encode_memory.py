"""The peak memory of `statecache encode` as the corpus grows.

python scripts/encode_memory.py [OPTIONS FOR ENCODE]
"""

import json
import sys
import tempfile
from pathlib import Path
from random import Random

from statecache.eval.timing import STATECACHE, cost_of
from statecache.sample import sample_words

# Chunks. The first run only fills the cache; the last makes an IVF file.
SIZES = (500, 500, 8_192, 24_576)
WORDS_PER_CHUNK = 20


def peak_megabytes(chunks: int) -> float:
    rng, words = Random(0), sample_words()
    with tempfile.TemporaryDirectory() as scratch:
        with Path(scratch, "corpus.jsonl").open("w") as corpus:
            for _ in range(chunks):
                text = " ".join(rng.choices(words, k=WORDS_PER_CHUNK))
                corpus.write(json.dumps({"text": text}) + "\n")
        encode = ["encode", corpus.name, "--store", f"{scratch}/store", "-q", *sys.argv[1:]]
        return cost_of(*STATECACHE, *encode).peak_bytes / 1e6


def main() -> None:
    peaks = [peak_megabytes(chunks) for chunks in SIZES][1:]
    print("| chunks | peak memory, MB | against the smallest |\n|---|---|---|")
    for chunks, peak in zip(SIZES[1:], peaks, strict=True):
        print(f"| {chunks:,} | {peak:.0f} | {peak / peaks[0]:.2f} |")


if __name__ == "__main__":
    main()
