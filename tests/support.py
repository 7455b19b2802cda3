"""Tiny models, and the real command line."""

import json
import os
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from forking import Forker
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from statecache import kernels
from statecache.codec.auto import Profiles
from statecache.codec.kv import KVMoments
from statecache.codec.packing import KV_PARTS, PACKERS, decoded, unpack_part, view_as_state
from statecache.compose import pointer
from statecache.engine.chunk_encoder import ChunkEncoder
from statecache.files import sha256
from statecache.model.families import parse_config
from statecache.model.families.mamba2 import mamba2_config
from statecache.model.folder import CALIBRATION_FILE, find_model
from statecache.model.reader import Description, adapted_weights, write_reader
from statecache.model.state import KVCache, KVSegment, Recurrent, State, kv_shape, recurrent_shapes
from statecache.model.synthetic import write_random_weights
from statecache.sample import SAMPLE_CORPUS, sample_words
from statecache.settings.overrides import Overrides

REPOSITORY = Path(__file__).parents[1]
SMALL_READER = str(REPOSITORY / "models/reader-135m")
tiny = partial(
    mamba2_config, d_model=32, layers=2, heads=4, head_dim=16, d_state=16, vocab_size=512
)
TINY = tiny()

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 512}
_ATTENDING = _SIZES | {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
# The config.json of a tiny model of each family but Mamba-2's.
FAMILIES = {
    "mamba": _SIZES | {"model_type": "mamba", "state_size": 6},
    "falcon-mamba": _SIZES | {"model_type": "falcon_mamba", "tie_word_embeddings": False},
    "llama": _ATTENDING | {"model_type": "llama", "intermediate_size": 48, "rope_theta": 500.0},
    "granite": _ATTENDING
    | {
        "model_type": "granitemoehybrid",
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "num_local_experts": 0,
        "shared_intermediate_size": 48,
        "mamba_n_heads": 4,
        "mamba_d_head": 16,
        "mamba_d_state": 16,
        "position_embedding_type": "nope",
        "attention_multiplier": 0.5,
        "embedding_multiplier": 3,
        "residual_multiplier": 0.7,
        "logits_scaling": 0.8,
        "tie_word_embeddings": True,
    },
    "qwen2": _ATTENDING | {"model_type": "qwen2", "intermediate_size": 48, "sliding_window": 8},
    "qwen3": _ATTENDING | {"model_type": "qwen3", "intermediate_size": 48, "head_dim": 12},
    "falcon-h1": _ATTENDING
    | {
        "model_type": "falcon_h1",
        "intermediate_size": 48,
        "head_dim": 12,
        "rope_theta": 1e11,
        "mamba_d_ssm": 48,
        "mamba_n_heads": 4,
        "mamba_d_state": 16,
        "embedding_multiplier": 5.6,
        "lm_head_multiplier": 0.8,
        "attention_in_multiplier": 1.5,
        "attention_out_multiplier": 0.6,
        "key_multiplier": 0.39,
        "ssm_in_multiplier": 1.25,
        "ssm_out_multiplier": 0.23,
        "ssm_multipliers": [0.35, 0.25, 0.18, 0.5, 0.7],
        "mlp_multipliers": [0.88, 0.58],
    },
}
CHAT_TEMPLATE = (
    "{{ bos_token }}Be brief.{% for message in messages %}"
    "<s>{{ message.role }}\n{{ message.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
CODECS = tuple(PACKERS)
READER_SETTINGS = {"prefix": "<s>Notes:", "stop": "", "chunk_tokens": 96, "max_tokens": 96}

needs_kernels = pytest.mark.skipif(not kernels.instruction_set(), reason="C++ kernels not built")
BACKENDS = ["reference", pytest.param("native", marks=needs_kernels)]


def family(name, **changes):
    return parse_config(FAMILIES[name] | changes)


def write_chat(folder, template=CHAT_TEMPLATE):
    settings = {"chat_template": template, "bos_token": {"content": "<s>"}}
    return write_files(folder, {"tokenizer_config.json": json.dumps(settings)})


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


def write_tiny_reader(folder, base, kv_heads=(1, 2), d_state=4, form=None, adapter=0.1, seed=0):
    """Random parameters for the llama in `base`. With `form`, it answers in no other."""
    config, rng = find_model(str(base)).config, np.random.default_rng(seed)
    layer, shapes = config.attention, config.tensor_shapes()
    others = sorted({*range(config.layers * layer.kv_heads)} - {*kv_heads}) if d_state else []
    heads, asking = len(others), len(kv_heads) * layer.heads // layer.kv_heads
    sizes = {
        "memory.W_B": (heads, layer.head_dim, d_state),
        "memory.B_bias": (heads, d_state),
        "memory.w_dt": (heads, layer.head_dim),
        "memory.dt_bias": (heads,),
        "adapter.W_C": (heads, d_state, layer.head_dim),
        "pointer.from_attention": (pointer.STATISTICS, asking, 5),
        "pointer.from_traits": (pointer.TRAITS, 5),
        "pointer.from_hidden": (3,),
        "pointer.from_summary": (config.d_model + 1, pointer.SUMMARY_LOGITS),
    }
    tensors = {name: 0.3 * rng.standard_normal(size, np.float32) for name, size in sizes.items()}
    tensors |= {"memory.A_log": np.full(heads, -4, "f"), "memory.unit": np.ones(heads, "f")}
    for name, members in adapted_weights(config.layers):
        outputs, inputs = sum(shapes[it][0] for it in members), shapes[members[0]][1]
        tensors[f"adapter.{name}.down"] = rng.standard_normal((2, inputs), np.float32) / inputs**0.5
        tensors[f"adapter.{name}.up"] = adapter * rng.standard_normal((outputs, 2), np.float32)
    if form:
        tensors["pointer.from_summary"][-1, pointer.FORMS.index(form)] = 30
    hashes = {path.name: sha256(path) for path in base.iterdir()}
    description = Description(str(base), hashes, kv_heads, tuple(others), d_state)
    write_reader(folder, description, tensors, READER_SETTINGS)
    return folder


def calibrate_tiny_reader(folder, seed=2):
    """As if it were equally sensitive to every error."""
    model = find_model(str(folder))
    encoder = ChunkEncoder(model, Overrides().resolve(model.settings))
    moments, size = KVMoments(model.config), model.config.attention.head_dim
    chunks = ((text, encoder.prompts.chunk(text)) for text in sentences(40, Random(seed)))
    for *_, encoded in encoder.read_chunks(chunks, encoder.read_prefix()):
        moments.add(encoded.packed)
    alike = np.tile(np.eye(size), (4, 1, 1))
    profiles = Profiles(kv=moments.profile({"kv": alike, "ssm": alike[:2]}))
    return write_files(folder, {CALIBRATION_FILE: profiles.to_bytes(model, encoder.prompts)})


def write_embedder(folder, model, seed=0):
    """An ONNX table of random vectors, for the tokens of `model`."""
    from onnx import TensorProto, helper, numpy_helper, save

    table = np.random.default_rng(seed).standard_normal((TINY.vocab_size, 8), np.float32)
    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", "input_ids"], ["vectors"])],
        "embedder",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, [1, None])],
        [helper.make_tensor_value_info("vectors", TensorProto.FLOAT, [1, None, 8])],
        [numpy_helper.from_array(table + 1, "table")],  # off centre, so that no text is far away
    )
    write_files(folder, {"tokenizer.json": (model / "tokenizer.json").read_bytes()})
    opsets = [helper.make_opsetid("", 17)]
    save(helper.make_model(graph, opset_imports=opsets, ir_version=8), folder / "model.onnx")
    return folder


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = {k: v.astype(np.float32) for k, v in safetensors.numpy.load_file(path).items()}
    edit(tensors)
    safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_recurrent(config, seed=0):
    rng = np.random.default_rng(seed)
    ssm, conv, decay = (rng.standard_normal(s, np.float32) for s in recurrent_shapes(config))
    return Recurrent(ssm, conv, -np.abs(decay))


def random_state(config, seed=0):
    state = State(config.recurrent and random_recurrent(config, seed))
    if not config.attention:
        return state
    shape = kv_shape(config, tokens=5 + seed)
    keys, values = np.random.default_rng(seed).standard_normal((2, *shape), np.float32)
    return state._replace(
        attended=KVCache((KVSegment({"keys": keys, "values": values}),), 5 + seed)
    )


def unpack(packed):
    packed = decoded(packed)
    parts = (part for part in (*Recurrent._fields, *KV_PARTS) if part in packed)
    return view_as_state({part: unpack_part(packed, part) for part in parts})


def parts_of(state):
    """All its arrays by name, with the runs joined."""
    parts = state.recurrent._asdict() if state.recurrent else {}
    for name in ("keys", "values") if state.attended.runs else ():
        parts[name] = np.concatenate([run.parts[name] for run in state.attended.runs], -2)
    return parts


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(2, 500, count).tolist()


def sentences(count, rng, words=12):
    """Made of the sample corpus's words, each as often as it is there."""
    pool = sample_words()
    return [" ".join(rng.choices(pool, k=words)) for _ in range(count)]


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True, dtype=np.float64)


def transformers_logprobs(folder, tokens, positions=None, bias=None):
    """(tokens, vocab_size), from one unpadded float32 pass. `bias` is attention's mask."""
    import torch
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())  # so the names of the tensors are its own
    options = {}
    if bias is not None:
        mask = torch.tensor(bias, dtype=torch.float32)[None, None]
        options = {"position_ids": torch.tensor([positions]), "attention_mask": mask}
    with torch.no_grad():
        return log_softmax(model(torch.tensor([tokens]), **options).logits[0].numpy())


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


def flip_a_bit(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def substance(store):
    """All that a store holds, without the names and numbers that depend on its history."""
    queries = {
        "chunks": """
            SELECT files.path, line + line_offset, page, name, metadata, text, tokens, state_key,
                (SELECT checksum FROM vectors WHERE vectors.text_id = texts.id),
                (SELECT count(*) FROM words WHERE words.rowid = texts.id)
            FROM texts LEFT JOIN chunks ON text_id = texts.id
            LEFT JOIN documents ON documents.id = document_id
            LEFT JOIN files ON files.id = documents.file_id""",
        "states": """
            SELECT key, states.checksum, summaries.checksum FROM states
            LEFT JOIN summaries USING (key)""",
        "words": "SELECT term, doc, cnt FROM temp.vocabulary",
        "indexes": "SELECT count(*) > 0 FROM indexes",
    }
    with closing(sqlite3.connect(store / "catalog.sqlite")) as catalog:
        catalog.execute("CREATE VIRTUAL TABLE temp.vocabulary USING fts5vocab(main, words, row)")
        held = {name: Counter(catalog.execute(sql)) for name, sql in queries.items()}
        listed = {path for (path,) in catalog.execute("SELECT path FROM listed_files")}
    files = {str(path.relative_to(store)) for path in store.rglob("*") if path.is_file()}
    return held | {"unlisted files": files - listed}


@dataclass
class Cli:
    """Runs `statecache` in a process of its own."""

    folder: Path
    model: Path
    env: dict = field(default_factory=dict)
    wrapper: tuple = ()
    embedder: Path | str = "none"
    forker: Forker | None = None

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
        """`exit=None` takes any exit code."""
        read_late = all(name.startswith(("STATECACHE_", "FAULT_")) for name in self.env)
        if self.forker and read_late and not (options or self.wrapper):
            result = self.forker.run(arguments, self.folder, os.environ | self.env, stdin)
        else:
            process = self.start(*arguments, **options)
            output = process.communicate(stdin, timeout=300)
            result = subprocess.CompletedProcess(arguments, process.returncode, *output)
        assert exit in (None, result.returncode), result.stderr
        return result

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
        """Write `files` under docs/, and encode them with the tiny model."""
        write_files(self.folder / "docs", files)
        model = ("--model", self.model, "--embedder", self.embedder)
        return self.json("encode", "docs", *model, *options, **expected)

    def paths(self, *arguments):
        return [source["path"] for source in self.json("search", *arguments)["sources"]]
