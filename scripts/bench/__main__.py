"""statecache against llama.cpp, transformers and the machine's limits, interleaved in one run.

`llama-bench` and `llama-quantize`, from a build of llama.cpp for this CPU, must be on the PATH.
"""

import argparse
import json
import math
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from ours import CHUNK_TOKENS, CHUNKS, STATECACHE, Statecache
from peers import LlamaCpp, Transformers

from statecache import hub
from statecache.errors import DownloadError
from statecache.eval.export import plot_lines
from statecache.eval.synthetic import random_model
from statecache.eval.timing import markdown_table, run, spread
from statecache.model.config import Config
from statecache.model.folder import Model, find_model
from statecache.model.state import zero_state
from statecache.model.tokenizer import TOKENIZER_FILE

HERE = Path(__file__).parent
LIKE_NEOX = "openai-community/gpt2"  # a tokenizer of the real one's kind and size, and so its cost
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FEW_CHUNKS = 16
STARTS = 21
TABLE_PROGRAM = """
import rich.console, rich.table, typer
def main():
    table = rich.table.Table("name", "value")
    table.add_row("a", "1")
    rich.console.Console().print(table)
typer.run(main)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["mamba2-130m", "mamba2-370m", SMOLLM2])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--most-chunks", type=int, default=256, help="in the first shape's plot")
    parser.add_argument("--plot", type=Path, default=Path("build/first-token.svg"))
    options = parser.parse_args()
    if not (shutil.which("llama-bench") and shutil.which("llama-quantize")):
        parser.error("put a build of llama.cpp on the PATH: docs/measurements.md says how")

    for shape in options.shapes:
        is_first = shape == options.shapes[0]
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory("-statecache-bench")))
            model, weights = published_or_random(shape, folder, stack)
            title = f"{shape}, {weights} weights, {options.threads} threads"
            print(f"## {title}\n")
            stored = max(FEW_CHUNKS, options.most_chunks if is_first else 0)
            ours = Statecache(model, folder, options.threads, stored)
            compare(ours, model, folder, options.threads, options.rounds)
            if is_first and options.most_chunks > 1:
                time_startup(ours.store)
                plot_first_tokens(ours, options.most_chunks, options.plot, title)


def published_or_random(shape: str, folder: Path, stack: ExitStack) -> tuple[Model, str]:
    if "/" in shape:
        return find_model(shape), "published"
    try:
        return find_model(f"state-spaces/{shape}"), "published"
    except DownloadError:
        made = stack.enter_context(random_model(folder / "model", shape))
        tokenizer, _ = hub.locate(LIKE_NEOX, [TOKENIZER_FILE], "model")
        shutil.copyfile(tokenizer / TOKENIZER_FILE, made / TOKENIZER_FILE)
        return find_model(str(made)), "random"


def compare(ours: Statecache, model: Model, folder: Path, threads: int, rounds: int) -> None:
    """Every ratio is taken within a round, so that a busy spell falls on both its sides."""
    limits = folder / "limits"
    run("c++", "-O2", "-march=native", "-pthread", HERE / "limits.cpp", "-o", limits)
    peers = LlamaCpp(model.weights, folder, threads), Transformers(model.weights, threads)

    def one_round() -> list[list[float]]:
        best = json.loads(run(limits, threads).stdout)
        own = ours.measure()
        # A peer's reading, with nothing to load, is what all three of our times are held against.
        theirs = [
            [*it, it.first_token_ms, it.first_token_ms] for it in (p.measure() for p in peers)
        ]
        return [own, *theirs, [best["products_per_s"], best["bytes_per_s"], 0, 0, 0]]

    # Each is (figure, round).
    own, llama, transformers, best = np.transpose([one_round() for _ in range(rounds)], (1, 2, 0))
    names = ["encode, tokens/s", "decode, tokens/s", f"first token from {CHUNKS} chunks, ms"]
    names += ["the same as a whole command, ms", "the same for a later question of a batch, ms"]
    rows = []
    for at, name in enumerate(names):
        gains = [
            (own[at] / peer[at]) ** (-1 if "ms" in name else 1) for peer in (llama, transformers)
        ]
        figures = (spread(each[at]) for each in (own, llama, transformers))
        rows.append([name, *figures, *(spread(gain, 1) for gain in gains)])
    header = ["statecache", "llama.cpp", "transformers", "× llama.cpp", "× transformers"]  # noqa: RUF001
    print_table(["median (range)", *header], rows)

    peak, weight_bytes, state_bytes = ours.memory()
    products = own[0] * products_per_token(model.config)
    recurrent = zero_state(model.config).recurrent  # keys and values are read as they are stored
    traffic = own[1] * (weight_bytes + (recurrent.ssm.nbytes if recurrent else state_bytes))
    print_table(
        ["", "used", "the machine's limit", "share, %"],
        [
            [name, spread(used / 1e9), spread(limit / 1e9), spread(100 * used / limit)]
            for name, used, limit in (
                ("encode, billion products/s", products, best[0]),
                ("decode, GB/s read", traffic, best[1]),
            )
        ],
    )
    parts = (peak, weight_bytes, state_bytes, peak - weight_bytes - state_bytes)
    print_table(
        ["peak memory of a query, MB", "packed weights", "states", "the rest"],
        [[f"{part / 1e6:,.0f}" for part in parts]],
    )


def products_per_token(config: Config) -> int:
    """Of the projections alone. The scan or the attention, in floats, comes on top."""
    shapes = config.tensor_shapes()
    every = sum(math.prod(shape) for name, shape in shapes.items() if name.endswith("proj.weight"))
    # In the last layer, encoding computes only what shapes the memory.
    if config.attention:
        return every - config.d_model * (config.d_model + 3 * config.d_mlp)
    return every - 2 * config.d_model * config.mamba2.d_inner


def time_startup(store: Path) -> None:
    commands = {
        "a typer program that prints a rich table": (sys.executable, "-c", TABLE_PROGRAM),
        "`--help`": (STATECACHE, "--help"),
        "`status`": (STATECACHE, "status", "--store", store),
        "`encode` with nothing to do": (STATECACHE, "encode", "--store", store),
    }
    times = 1000 * np.array([[run(*c).seconds for c in commands.values()] for _ in range(STARTS)]).T
    rows = (
        [name, spread(ms), spread(ms / times[0], 2)]
        for name, ms in zip(commands, times, strict=True)
    )
    print_table(["command", "ms", "against the first"], rows)


def plot_first_tokens(ours: Statecache, max_chunks: int, path: Path, title: str) -> None:
    sizes = [2**power for power in range(max_chunks.bit_length())]
    times = []
    for k in sizes:  # reading hundreds of chunks takes a minute, so it is timed once, in the middle
        before, [read] = ours.ask(k), ours.ask(k, "concat", questions=1)
        times.append((k, [it.first_token_ms for it in before + ours.ask(k)], read.first_token_ms))
    print_table(
        ["chunks", "from states, ms", "with `concat`, ms", "times sooner"],
        (
            [str(k), spread(cached), f"{read:,.0f}", f"{read / statistics.median(cached):,.0f}"]
            for k, cached, read in times
        ),
    )
    lines = {
        "reading the text (concat)": [(k, read, read, read) for k, _, read in times],
        "from cached states (picaso-r)": [
            (k, statistics.median(cached), min(cached), max(cached)) for k, cached, _ in times
        ],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    labels = {"x_label": f"chunks of {CHUNK_TOKENS} tokens", "y_label": "first token, ms"}
    plot_lines(path, lines, title=title, log_x=True, log_y=True, **labels)
    print(f"The plot is {path}.\n")


def print_table(header: Sequence[str], rows: Iterable[Iterable[str]]) -> None:
    print(markdown_table(header, rows), flush=True)


if __name__ == "__main__":
    main()
