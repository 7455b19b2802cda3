"""The peers, which have no states to start from and must read the chunks."""

import json
import time
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from gguf_files import write_gguf
from ours import CHUNK_TOKENS, CHUNKS
from transformers import AutoConfig, AutoModelForCausalLM, logging

from statecache.eval.bench import DECODED_TOKENS
from statecache.eval.timing import run
from statecache.model.weights import Weights, as_stored

SLOW_DECODED_TOKENS = 8


class Figures(NamedTuple):
    encode_tokens_per_s: float
    decode_tokens_per_s: float
    first_token_ms: float  # from CHUNKS chunks, once loaded


class LlamaCpp:
    """Credited, in each figure of each round, with the best of F32 and Q8_0.

    With attention layers it is also tried with and without its flash attention, and decodes after
    reading the chunks, as statecache does.
    """

    def __init__(self, weights: Weights, folder: Path, threads: int) -> None:
        self._files, self._threads = [folder / "f32.gguf", folder / "q8_0.gguf"], threads
        self._depth = CHUNKS * CHUNK_TOKENS if weights.config.attention else 0
        write_gguf(weights, self._files[0])
        run("llama-quantize", *self._files, "Q8_0")

    def measure(self) -> Figures:
        reading = self._best("-p", f"{CHUNK_TOKENS},{CHUNKS * CHUNK_TOKENS}", "-n", 0)
        [decoding] = self._best("-p", 0, "-n", DECODED_TOKENS, "-d", self._depth)
        return Figures(reading[0], decoding, 1000 * CHUNKS * CHUNK_TOKENS / reading[1])

    def _best(self, *tests: object) -> list[float]:
        """The rate of each test."""
        rates = []
        for file, flash in product(self._files, (0, 1) if self._depth else (0,)):
            options = ("-m", file, "-t", self._threads, "-fa", flash, "-r", 1, "-o", "json")
            report = run("llama-bench", *options, *tests)
            rates.append([test["avg_ts"] for test in json.loads(report.stdout)])
        return list(np.max(rates, axis=0))


class Transformers:
    """In fp32, on its plain torch path."""

    def __init__(self, weights: Weights, threads: int) -> None:
        torch.set_num_threads(threads)
        logging.set_verbosity_error()  # it warns that the kernels for a GPU are absent
        config = AutoConfig.for_model(**weights.config.hf_config)
        self._model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        ours = {name: weights[name] for name in weights.config.tensor_shapes()}
        tensors = {name: torch.tensor(it) for name, it in as_stored(weights.config, ours).items()}
        self._model.load_state_dict(tensors, strict=False)  # a tied head is not among them
        self._seconds_to_read(2)

    def measure(self) -> Figures:
        reading, cache = self._seconds_to_read(CHUNKS * CHUNK_TOKENS)
        decoding = sum(self._seconds_to_read(1, cache)[0] for _ in range(SLOW_DECODED_TOKENS))
        return Figures(
            CHUNK_TOKENS / self._seconds_to_read(CHUNK_TOKENS)[0],
            SLOW_DECODED_TOKENS / decoding,
            1000 * reading,
        )

    @torch.inference_mode()
    def _seconds_to_read(self, tokens: int, cache: object = None) -> tuple[float, object]:
        started = time.perf_counter()
        output = self._model(
            torch.arange(tokens)[None], cache=cache, use_cache=True, logits_to_keep=1
        )
        return time.perf_counter() - started, output.cache
