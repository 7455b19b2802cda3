"""The codecs side by side on SQuAD dev's paragraphs, with the builtin model."""

import argparse
import os
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as the command line sets it, before numpy is imported

from statecache.eval.bench import first_token_ms
from statecache.eval.records import write_texts
from statecache.eval.tasks.squad import find_squad, read_paragraphs
from statecache.eval.timing import spread
from statecache.ingest.encode import Options, encode
from statecache.maintain.status import status
from statecache.progress import SILENT
from statecache.settings.overrides import Overrides

CODECS = ("fp16", "int8", "auto")
TIMED_STATES = 200
QUESTIONS_PER_ROUND = 20
NO_STATES = Options(max_state_bytes=0)


def encoding_rate(folder, overrides):
    encode(folder, [], overrides, SILENT, NO_STATES)
    limit = TIMED_STATES * status(folder, SILENT).state_bytes
    done = encode(folder, [], overrides, SILENT, Options(max_state_bytes=limit))
    return done.tokens / done.seconds


def report(title, by_codec):
    for codec, values in by_codec.items():
        ratios = [own / base for own, base in zip(values, by_codec["int8"], strict=True)]
        median = statistics.median(values)
        print(f"{title}, {codec}: {median:,.1f}; against int8 {spread(ratios, 2)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public datasets")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    paragraphs = list(read_paragraphs(find_squad(options.data)))
    questions = [paragraph.qas[0].question for paragraph in paragraphs]
    overrides = Overrides({"model": "builtin", "embedder": "none", "threads": options.threads})

    with tempfile.TemporaryDirectory() as scratch:
        corpus = write_texts(Path(scratch, "rows.jsonl"), (it.context for it in paragraphs))
        bare = Path(scratch, "bare")
        encode(bare, [corpus], overrides.with_flags(codec="int8"), SILENT, NO_STATES)
        stores, sizes = {codec: Path(scratch, codec) for codec in CODECS}, {}
        for codec, folder in stores.items():
            encode(folder, [corpus], overrides.with_flags(codec=codec), SILENT)
            stored = status(folder, SILENT)
            sizes[codec] = (stored.bytes.total - status(bare, SILENT).bytes.total) / stored.states
            print(
                f"bytes a state, {codec}: {sizes[codec]:,.0f}, of which {stored.state_bytes:,} "
                f"arrays; {sizes['fp16'] / sizes[codec]:.1f} times fewer than fp16"
            )

        first_tokens, rates = defaultdict(list), defaultdict(list)
        for turn in range(options.rounds):
            asked = questions[turn :: len(questions) // QUESTIONS_PER_ROUND]
            for codec, folder in stores.items():
                times = [first_token_ms(folder, overrides, question) for question in asked]
                first_tokens[codec].append(statistics.mean(times))
        for _ in range(options.rounds):
            for codec, folder in stores.items():
                rates[codec].append(encoding_rate(folder, overrides))
    report("first token, ms", first_tokens)
    report("encoding, tokens/s", rates)


if __name__ == "__main__":
    main()
