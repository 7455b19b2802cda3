"""`bench`: the real `encode` and `query`, timed on made-up text in chunks of full length."""

import json
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random

import msgspec
import numpy as np

from statecache import cache
from statecache.compose.mixing import compose
from statecache.engine.chunk_encoder import ChunkEncoder
from statecache.engine.plan import plan_engine
from statecache.errors import UsageError
from statecache.eval.timing import Sample
from statecache.ingest.encode import encode
from statecache.maintain.status import status
from statecache.model.folder import find_model
from statecache.model.synthetic import PUBLISHED_SHAPES, write_random_weights
from statecache.progress import SILENT, Reporter
from statecache.query.query import Answerer
from statecache.sample import sample_questions, sample_words
from statecache.session import Session
from statecache.settings import BUILTIN, Overrides
from statecache.store.store import Store

LEAST_CHUNKS = 8
DECODED_TOKENS = 64


class Benchmark(msgspec.Struct):
    model: str
    backend: str
    precision: str
    codec: str
    threads: int
    k: int
    chunk_tokens: int
    encode_tokens_per_s: Sample  # codec and shard writes included
    decode_tokens_per_s: Sample
    first_token_ms: Sample  # once loaded, retrieval included
    concat_first_token_ms: Sample
    speedup: float


def benchmark(
    overrides: Overrides, shape: str | None, repeats: int, reporter: Reporter
) -> Benchmark:
    with tempfile.TemporaryDirectory(prefix="statecache-bench-") as scratch, ExitStack() as stack:
        if shape:
            drawn = stack.enter_context(random_model(Path(scratch, "model"), shape))
            overrides = overrides.with_flags(model=str(drawn))
        model = find_model(overrides.resolve().model)
        encoder = ChunkEncoder(model, overrides.resolve(model.settings))
        corpus, store = Path(scratch, "corpus.jsonl"), Path(scratch, "store")
        write_corpus(corpus, encoder, max(LEAST_CHUNKS, encoder.settings.k))

        # The measurements take turns, so that a busy spell of the machine falls on all of them.
        rounds, question = [], sample_questions()[0]
        ways = [overrides.with_flags(compose=way, max_tokens=1) for way in ("picaso-r", "concat")]
        with reporter.task("measuring", repeats, "rounds") as advance:
            for _ in range(repeats):
                shutil.rmtree(store, ignore_errors=True)
                encoded = encode(store, [corpus], overrides, SILENT)
                first_tokens = (first_token_ms(store, way, question) for way in ways)
                rounds.append(
                    (encoded.tokens / encoded.seconds, decode_rate(encoder), *first_tokens)
                )
                advance(1)
        held = status(store, reporter)
        codec = "int8" if held.calibration in ("int8", "unsuited") else held.codec

    encoding, decoding, cached, concat = map(Sample.of, zip(*rounds, strict=True))
    settings, plan = encoder.settings, plan_engine(encoder.settings, model.config)
    return Benchmark(
        model=f"random weights in the shape of {shape}" if shape else model.name,
        backend=plan.backend,
        precision=plan.precision,
        codec=codec,
        threads=settings.threads,
        k=settings.k,
        chunk_tokens=settings.chunk_tokens,
        encode_tokens_per_s=encoding,
        decode_tokens_per_s=decoding,
        first_token_ms=cached,
        concat_first_token_ms=concat,
        speedup=concat.median / cached.median,
    )


@contextmanager
def random_model(folder: Path, shape: str) -> Iterator[Path]:
    """Writes one to `folder`. Afterwards its packed weights leave the user's cache."""
    config = PUBLISHED_SHAPES.get(shape) or PUBLISHED_SHAPES.get(f"mamba2-{shape}")
    if config is None:
        raise UsageError(f"there is no shape {shape}: use one of {', '.join(PUBLISHED_SHAPES)}")
    write_random_weights(folder, config)
    shutil.copy(find_model(BUILTIN).tokenizer.path, folder)
    digest = find_model(str(folder)).weights.digest
    try:
        yield folder
    finally:
        cache.forget(digest)


def write_corpus(path: Path, encoder: ChunkEncoder, chunks: int) -> None:
    """Rows that each fill one chunk, and that all match the question, whatever the retriever."""
    rng, limit = Random(0), encoder.settings.chunk_tokens - len(encoder.prompts.separator)
    words = sample_words()
    with path.open("w") as file:
        for _ in range(chunks):
            text = " ".join([*sample_questions()[0].split()[:1], *rng.choices(words, k=limit)])
            _, spans = encoder.model.tokenizer.encode_with_spans(text)
            file.write(json.dumps({"text": text[: spans[limit - 1][1]]}) + "\n")


def decode_rate(encoder: ChunkEncoder) -> float:
    """After k full chunks, as attention layers slow down with every token that they hold."""
    settings, prefix = encoder.settings, encoder.read_prefix()
    chunks = [[0] * settings.chunk_tokens] * (settings.k if encoder.model.config.attention else 1)
    states = [reading.packed for reading in encoder.engine.encode(chunks, prefix, "int8")]
    stream = encoder.engine.stream(compose("picaso-r", states, np.ones(len(states), "f"), prefix))
    logits = stream.feed([0])
    started = time.perf_counter()
    for _ in range(DECODED_TOKENS):
        logits = stream.feed([int(logits.argmax())])
    return DECODED_TOKENS / (time.perf_counter() - started)


def first_token_ms(folder: Path, overrides: Overrides, question: str) -> float:
    """Of the first question after loading, as a shell command meets it."""
    with Store.reading(folder, SILENT.warn) as store:
        timing = Answerer(Session(store, overrides), SILENT).answer(question).timing_ms
    assert timing.first_token is not None
    return timing.first_token
