"""statecache against mamba-ssm's own model on one GPU, on the same random bf16 weights.

    python scripts/bench_gpu.py [--shape mamba2-2.7b] [--rounds 5]

The measurements take turns, after two rounds that compile kernels and capture graphs.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import numpy as np
import torch

from statecache.compose.mixing import compose
from statecache.engine.chunk_encoder import ChunkEncoder
from statecache.engine.nn.fused.borrowed import bare_package
from statecache.engine.plan import open_engine
from statecache.eval.bench import write_corpus
from statecache.ingest.encode import encode
from statecache.model.folder import find_model
from statecache.model.state import zero_state
from statecache.model.synthetic import PUBLISHED_SHAPES
from statecache.model.weights import Weights
from statecache.progress import SILENT
from statecache.query.query import Answerer
from statecache.sample import sample_questions
from statecache.session import Session
from statecache.settings import BUILTIN, Overrides, Settings
from statecache.store.store import Store

DEVICE = "cuda"
CHUNK_TOKENS, QUESTION_TOKENS, DECODED_TOKENS = 256, 24, 128
K, ENCODED_CHUNKS, STORED_CHUNKS = 10, 320, 16
PEER_BATCH = 32
WARM_UP_ROUNDS = 2


class Peer:
    """MambaLMHeadModel as the published checkpoints configure it, with its kernels autotuned."""

    def __init__(self, config):
        if importlib.util.find_spec("selective_scan_cuda") is None:  # only Mamba-1 calls it
            sys.modules["selective_scan_cuda"] = ModuleType("selective_scan_cuda")
        with bare_package():
            from mamba_ssm.models.mixer_seq_simple import MambaConfig, MambaLMHeadModel
            from mamba_ssm.modules.mamba2 import causal_conv1d_fn
            from mamba_ssm.utils.generation import InferenceParams

        self.has_causal_conv1d, self._params = causal_conv1d_fn is not None, InferenceParams
        sizes = config.mamba2
        layer = {"layer": "Mamba2", "d_state": sizes.d_state, "headdim": sizes.head_dim}
        shape = MambaConfig(
            d_model=config.d_model,
            n_layer=config.layers,
            vocab_size=config.vocab_size,
            ssm_cfg=layer | {"ngroups": sizes.groups},
            tie_embeddings=config.tied,
        )
        self.model = MambaLMHeadModel(shape, device=DEVICE, dtype=torch.bfloat16)
        self._caches = {n: self.model.allocate_inference_cache(n, 1) for n in (1, PEER_BATCH)}

    @torch.inference_mode()
    def prefill(self, rows):
        """Its states stay on the GPU, in bf16. Returns the last logits."""
        params = self._params(1, len(rows), key_value_memory_dict=self._caches[len(rows)])
        tokens = rows if torch.is_tensor(rows) else torch.tensor(rows, device=DEVICE)
        return self.model(tokens, inference_params=params, num_last_tokens=1).logits[:, 0]

    def decoding_seconds(self, prompt):
        tokens = torch.tensor([prompt], device=DEVICE)
        whole, prefill = (
            seconds(self.model.generate, tokens, len(prompt) + 1 + count, cg=True)
            for count in (DECODED_TOKENS, 0)
        )
        return whole - prefill


class PeerWeights(dict):
    """Stands in for `Weights`, so that no checkpoint has to be written and read."""

    def __init__(self, peer, config):
        tensors = peer.model.state_dict().items()
        super().__init__({name.replace("embedding.", "embeddings."): t for name, t in tensors})
        self.config = config


def seconds(function, *arguments, **options):
    torch.cuda.synchronize()
    started = time.perf_counter()
    function(*arguments, **options)
    torch.cuda.synchronize()
    return time.perf_counter() - started


class EngineRace:
    """Both sides start from token ids. Nothing is retrieved, checked or written."""

    def __init__(self, engine, peer):
        self.engine, self.peer, self.zero = engine, peer, zero_state(engine.config)
        rng, top = np.random.default_rng(0), engine.config.vocab_size
        self.chunks = rng.integers(top, size=(ENCODED_CHUNKS, CHUNK_TOKENS)).tolist()
        self.question = rng.integers(top, size=QUESTION_TOKENS).tolist()
        self.text = [token for chunk in self.chunks[:K] for token in chunk] + self.question
        self.batches = torch.tensor(self.chunks, device=DEVICE).split(PEER_BATCH)
        self.keys = [f"chunk {n}" for n in range(K)]
        self.states = [
            {name: part.copy() for name, part in packed.items()}  # out of pinned memory
            for packed, _ in engine.encode(self.chunks[:K], self.zero, "int8")
        ]

    def disagreement(self):
        ours = self.engine.stream(self.zero).feed(self.text)[0]
        theirs = self.peer.prefill([self.text])[0].float().cpu().numpy()
        return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)

    def round(self):
        tokens, peer = ENCODED_CHUNKS * CHUNK_TOKENS, self.peer
        self.engine.residents.release()
        return {
            "peer prefill": tokens / seconds(lambda: list(map(peer.prefill, self.batches))),
            "encode": tokens / seconds(self._encode),
            "peer first token": 1000 * seconds(lambda: int(peer.prefill([self.text]).argmax())),
            "first token, states in host memory": 1000 * seconds(self._first_token),
            "first token, states on the GPU": 1000 * seconds(self._first_token),
            "peer decode": DECODED_TOKENS / peer.decoding_seconds(self.chunks[0]),
            "decode": DECODED_TOKENS / seconds(self._decode, self.engine.stream(self.zero)),
        }

    def _encode(self):
        for _ in self.engine.encode(self.chunks, self.zero, "int8"):
            pass

    def _first_token(self):
        states = [self.engine.resident(k) or s for k, s in zip(self.keys, self.states, strict=True)]
        mixture = compose("picaso-r", states, np.ones(K), None, self.keys)
        return self.engine.stream(mixture).feed(self.question).argmax()

    def _decode(self, stream):
        token = 0
        for _ in range(DECODED_TOKENS):
            token = int(stream.feed([token]).argmax())


class StoreRace:
    """The real `encode` and `query`, with BM25, on a store in `folder` and the loaded engine."""

    def __init__(self, engine, folder, stack):
        self.engine, self.store, self.corpus = engine, folder / "store", folder / "corpus.jsonl"
        (model := folder / "model").mkdir()
        (model / "config.json").write_text(json.dumps(engine.config.described))
        shutil.copy(find_model(BUILTIN).tokenizer.path, model)
        stack.enter_context(patch.object(Weights, "digest", "random"))
        stack.enter_context(patch.object(ChunkEncoder, "engine", engine))
        self.overrides = Overrides(
            {"model": str(model), "embedder": "none", "k": K, "max_tokens": 1}
        )
        write_corpus(self.corpus, ChunkEncoder(find_model(str(model)), Settings()), STORED_CHUNKS)

    def round(self):
        shutil.rmtree(self.store, ignore_errors=True)
        encoded = encode(self.store, [self.corpus], self.overrides, SILENT)
        self.engine.residents.release()
        with Store.reading(self.store, SILENT.warn) as store:
            first, again, quoting = (self._ask(store, way) for way in ("free", "free", "span"))
        return {
            "encode, into a store": encoded.tokens / encoded.seconds,
            "first token of a query, states in the page cache": first,
            "first token of a query, states on the GPU": again,
            "first token of a query, states on the GPU, span decoding": quoting,
        }

    def _ask(self, store, decode):
        answerer = Answerer(Session(store, self.overrides.with_flags(decode=decode)), SILENT)
        answer = answerer.answer(sample_questions()[0])
        assert [source.cached for source in answer.sources] == [True] * K
        return answer.timing_ms.first_token


# Each of the peer's figures, with its unit, and how ours that compare with it begin.
COMPARISONS = [
    ("peer prefill", "tokens/s", "encode"),
    ("peer first token", "ms", "first token"),
    ("peer decode", "tokens/s", "decode"),
]


def print_table(samples):
    print("| what | median | least to most | times as fast as the peer |\n|---|---|---|---|")
    for peer, unit, ours in COMPARISONS:
        digits = 1 if unit == "ms" else 0
        for name in (peer, *(name for name in samples if name.startswith(ours))):
            median = statistics.median(values := samples[name])
            ratio = (median / statistics.median(samples[peer])) ** (-1 if unit == "ms" else 1)
            spread = f"{min(values):,.{digits}f} to {max(values):,.{digits}f}"
            print(f"| {name} | {median:,.{digits}f} {unit} | {spread} | {ratio:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", choices=PUBLISHED_SHAPES, default="mamba2-2.7b")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: torch finds no GPU here")

    torch.manual_seed(0)
    peer = Peer(config := PUBLISHED_SHAPES[options.shape])
    engine = open_engine(PeerWeights(peer, config), Settings(device=DEVICE, backend="mamba-ssm"))
    versions = (f"{n} {importlib.metadata.version(n)}" for n in ("torch", "triton", "mamba-ssm"))
    print(f"{options.shape} on {torch.cuda.get_device_name()}; {', '.join(versions)}")
    print(f"the peer runs {'with' if peer.has_causal_conv1d else 'WITHOUT'} causal-conv1d")

    samples = defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="statecache-bench-") as scratch, ExitStack() as stack:
        races = EngineRace(engine, peer), StoreRace(engine, Path(scratch), stack)
        for number in range(-WARM_UP_ROUNDS, options.rounds):
            figures = races[0].round() | races[1].round()
            for name in figures if number >= 0 else ():
                samples[name].append(figures[name])
    print(f"the two sides' logits for the same text differ by {races[0].disagreement():.1%}")
    print_table(samples)


if __name__ == "__main__":
    main()
