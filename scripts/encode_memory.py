"""The peak memory of `statecache encode` as the corpus grows, by default on the builtin model.

python scripts/encode_memory.py [OPTIONS FOR ENCODE]
"""

import sys
import tempfile
from pathlib import Path

from statecache.eval.records import write_texts
from statecache.eval.synthetic import random_texts
from statecache.eval.timing import STATECACHE, markdown_table, run

SIZES = (500, 8_192, 24_576)  # in chunks; the last makes an IVF file
WORDS_PER_CHUNK = 20


def peak_megabytes(chunks: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        corpus = write_texts(Path(scratch, "corpus.jsonl"), random_texts(chunks, WORDS_PER_CHUNK))
        options = ("--store", f"{scratch}/store", "--model", "builtin", *sys.argv[1:])
        return run(*STATECACHE, "encode", corpus, *options).peak_bytes / 1e6


if __name__ == "__main__":
    peak_megabytes(SIZES[0])  # fills the user's cache
    peaks = {chunks: peak_megabytes(chunks) for chunks in SIZES}
    rows = ([f"{n:,}", f"{mb:.0f}", f"{mb / peaks[SIZES[0]]:.2f}"] for n, mb in peaks.items())
    print(markdown_table(["chunks", "peak memory, MB", "against the smallest"], rows))
