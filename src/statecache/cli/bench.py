"""`bench`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from statecache.cli.help import Heading
from statecache.cli.options import ENCODING, ENGINE, Call, command
from statecache.cli.terminal import print_table, safe, say
from statecache.errors import UsageError
from statecache.files import as_paths
from statecache.progress import counted, human_bytes

if TYPE_CHECKING:
    from statecache.eval.bench import Benchmark
    from statecache.eval.scale import Scale, Size

SIZES = (10_000, 100_000, 1_000_000)
MAX_REAL = 20_000
SIZES_PER_TABLE = 3  # more would not fit in 80 columns


def _of_scale(flag: str, metavar: str, description: str, **limits: Any) -> Any:
    return typer.Option(
        flag, metavar=metavar, help=description, rich_help_panel=Heading.SCALE, **limits
    )


@command(*ENCODING, "text_field", "k", *ENGINE)
def bench(
    call: Call,
    subject: Annotated[
        Literal["speed", "scale"], typer.Argument(metavar="[speed|scale]", show_default=False)
    ] = "speed",
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH]...", help="For scale: the real text to start from."),
    ] = None,
    shape: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Use random weights of a published architecture, such as mamba2-130m.",
        ),
    ] = None,
    repeats: Annotated[int, typer.Option(metavar="N", min=1, help="Runs of each measurement.")] = 5,
    sizes: Annotated[
        list[int] | None,
        _of_scale("--size", "N", "The number of chunks in a store; repeatable.", min=1),
    ] = None,
    real: Annotated[
        int | None, _of_scale("--real", "N", "Maximum chunks of real text to embed.", min=1)
    ] = None,
    questions: Annotated[
        Path | None, _of_scale("--questions", "FILE", "Questions, one per line.")
    ] = None,
    keep: Annotated[
        Path | None,
        _of_scale("--keep", "DIR", "Build the stores in this folder, or reuse those in it."),
    ] = None,
) -> None:
    """Measure speed, or how it scales with the size of the store.

    speed, the default, times encoding, decoding and the first token. scale builds stores of
    10,000, 100,000 and 1,000,000 chunks, and times whole commands on them. With builtin, that
    takes 40 minutes and 5 GB.
    """
    if subject == "speed":
        from statecache.eval.bench import benchmark

        if paths or sizes or real or questions or keep:
            raise UsageError("a path, --size, --real, --questions and --keep need `bench scale`")
        call.overrides.forbid("text_field", because="to `bench speed`")
        if shape:
            call.overrides.forbid("model", because="with --shape")
        return call.show(benchmark(call.overrides, shape, repeats, call.reporter), _print_benchmark)

    from statecache.eval.scale import Plan, benchmark_scale
    from statecache.sample import SAMPLE_CORPUS

    if shape:
        raise UsageError("--shape does not apply to `bench scale`: leave it out")
    call.overrides.forbid("k", "device", "backend", "precision", because="to `bench scale`")
    lines = questions.read_text("utf-8-sig", errors="replace").splitlines() if questions else []
    plan = Plan(
        paths=as_paths(paths) or [SAMPLE_CORPUS],
        questions=[line for line in lines if line.strip()],
        sizes=sorted({*(sizes or SIZES)}),
        max_real=real or MAX_REAL,
        repeats=repeats,
        keep=keep,
    )
    return call.show(benchmark_scale(plan, call.overrides, call.reporter), _print_scale)


def _print_scale(result: "Scale") -> None:
    for first in range(0, len(result.sizes), SIZES_PER_TABLE):
        _print_sizes(result.sizes[first : first + SIZES_PER_TABLE])
        say()
    say("* Extrapolated: only the chunks that the queries retrieve were encoded.")
    say("A synthetic chunk joins parts of two real ones, and its vector is their sum.")


def _print_sizes(sizes: list["Size"]) -> None:
    rows = [
        ("chunks", *(f"{size.chunks:,}" for size in sizes)),
        ("of which synthetic", *(f"{size.made_up:,}" for size in sizes)),
        ("on disk", *(human_bytes(size.bytes) for size in sizes)),
        ("tokens", *(f"{size.full.tokens:,}" for size in sizes)),
        ("with all states*", *(human_bytes(size.full.bytes) for size in sizes)),
        ("embedding all*", *(f"{size.full.embedding_s / 60:,.1f} min" for size in sizes)),
        ("encoding all*", *(f"{size.full.encoding_s / 60:,.1f} min" for size in sizes)),
        ("recall@10, dense", *(f"{size.recall_by_meaning:.3f}" for size in sizes)),
        ("recall@10, BM25", *(f"{size.recall_by_words:.3f}" for size in sizes)),
    ]
    for name in sizes[0].commands:
        timed = [size.commands[name] for size in sizes]
        rows.append((name, *(f"{it.seconds.median:.2f} s, x{it.ratio.median:.2f}" for it in timed)))
        rows.append(("  peak memory", *(human_bytes(it.peak_bytes) for it in timed)))
    print_table(rows, header=True)


def _print_benchmark(result: "Benchmark") -> None:
    say(safe(result.model))
    say(f"{result.backend}, {result.precision} weights, {result.codec} states")
    say(f"{counted(result.threads, 'thread')}; {result.k} chunks of {result.chunk_tokens} tokens\n")
    samples = {
        "encode, tokens/s": result.encode_tokens_per_s,
        "decode, tokens/s": result.decode_tokens_per_s,
        "first token from states, ms": result.first_token_ms,
        "first token with concat, ms": result.concat_first_token_ms,
    }
    rows = (
        (name, *(f"{x:,.1f}" for x in (s.median, s.least, s.most))) for name, s in samples.items()
    )
    print_table([("", "median", "min", "max"), *rows], header=True)
    say(f"\nStates give the first token {result.speedup:.1f} times sooner than reading the text.")
