from typing import TYPE_CHECKING, Annotated

import typer

from statecache.cli.options import ENCODING, ENGINE, Call, command
from statecache.cli.terminal import print_table, safe, say
from statecache.progress import counted

if TYPE_CHECKING:
    from statecache.measure.bench import Benchmark


@command(*ENCODING, "k", *ENGINE)
def bench(
    call: Call,
    shape: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Random weights of a published shape, e.g. mamba2-130m."),
    ] = None,
    repeats: Annotated[int, typer.Option(metavar="N", min=1, help="Runs of each measurement.")] = 5,
) -> None:
    """Measure encoding, decoding, and the time to the first token."""
    from statecache.measure.bench import benchmark

    if shape:
        call.choices.forbid("model", because="with --shape")
    call.show(benchmark(call.choices, shape, repeats, call.reporter), _print_benchmark)


def _print_benchmark(result: "Benchmark") -> None:
    say(
        safe(f"{result.model}; {result.backend}, {result.precision} weights, {result.codec} states")
    )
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
    print_table([("", "median", "least", "most"), *rows], header=True)
    say(f"\nStates give the first token {result.speedup:.1f} times sooner than reading the text.")
