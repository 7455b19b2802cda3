"""Tiny models, and the real command line."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from statecache import kernels
from statecache.measure.sample import SAMPLE_CORPUS
from statecache.model.config import Mamba2Config
from statecache.model.state import Recurrent, state_shapes
from statecache.model.synthetic import write_random_weights

REPOSITORY = Path(__file__).parents[1]
TINY = Mamba2Config(d_model=32, layers=2, heads=4, head_dim=16, d_state=16, vocab_size=512)

needs_kernels = pytest.mark.skipif(not kernels.instruction_set(), reason="C++ kernels not built")
BACKENDS = ["reference", pytest.param("native", marks=needs_kernels)]


def write_model(folder, config=TINY, seed=0, bos=False):
    """Random weights with a byte-level tokenizer that leaves a few rows as padding."""
    write_random_weights(folder, config, seed)
    bpe = tokenizers.Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=config.vocab_size - 12,
        special_tokens=["<|endoftext|>", "<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train(sorted(map(str, SAMPLE_CORPUS.iterdir())), trainer)
    if bos:
        bpe.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    bpe.save(str(folder / "tokenizer.json"))
    return folder


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = {k: v.astype(np.float32) for k, v in safetensors.numpy.load_file(path).items()}
    edit(tensors)
    safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_state(config, seed=0):
    rng = np.random.default_rng(seed)
    ssm, conv, decay = (rng.standard_normal(s, np.float32) for s in state_shapes(config))
    return Recurrent(ssm, conv, -np.abs(decay))


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(2, 500, count).tolist()


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def transformers_logprobs(folder, tokens):
    """(tokens, vocab_size), from one unpadded float32 pass."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return log_softmax(model(torch.tensor([tokens])).logits[0].numpy())


def write_files(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@dataclass
class Cli:
    """Runs `statecache` in a process of its own."""

    folder: Path
    model: Path
    env: dict = field(default_factory=dict)
    wrapper: tuple = ()

    @property
    def store(self):
        return self.folder / ".statecache"

    def start(self, *arguments, python=("-m", "statecache"), **options):
        command = [*self.wrapper, sys.executable, *python, *map(os.fspath, arguments)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = os.environ | self.env
        options = {"encoding": "utf-8", **pipes, **options}
        return subprocess.Popen(command, cwd=self.folder, env=environment, **options)

    def __call__(self, *arguments, exit=0, stdin=None, **options):
        process = self.start(*arguments, **options)
        out, err = process.communicate(stdin, timeout=300)
        assert process.returncode == exit, err
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def fails(self, *arguments, exit):
        """The message, which must be one line, and the same on stderr as in the JSON."""
        result = self(*arguments, "--json", exit=exit)
        message = json.loads(result.stdout)["error"]["message"]
        assert result.stderr.splitlines()[-1] == f"error: {message}"
        assert "unexpected" not in message
        return message

    def encode(self, files, *options, **expected):
        """Write `files` under docs/, and encode them with the tiny model and BM25."""
        write_files(self.folder / "docs", files)
        tiny = ("--model", self.model, "--embedder", "none")
        return self.json("encode", "docs", *tiny, *options, **expected)

    def paths(self, *arguments):
        return [source["path"] for source in self.json("search", *arguments)["sources"]]
