import json
import math
import shutil
import sys
import tracemalloc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch
from support import TINY, edit_config, edit_tensors, family, tiny, write_model

from statecache.errors import ModelError, StatecacheError, UnsupportedModelError
from statecache.model.families import parse_config
from statecache.model.folder import ASSETS, find_model
from statecache.model.published import published
from statecache.model.reader import read_reader
from statecache.model.state import recurrent_shapes
from statecache.model.synthetic import PUBLISHED_SHAPES
from statecache.model.weigher import read_weigher

STATE_SPACES_TINY = {
    "d_model": 32,
    "n_layer": 2,
    "vocab_size": 500,
    "pad_vocab_size_multiple": 16,
    "d_intermediate": 0,
    "attn_layer_idx": [],
    "ssm_cfg": {"layer": "Mamba2", "headdim": 16, "d_state": 16},
}


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def take_tensors(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    return tensors


def to_state_spaces(folder):
    tensors = {k: torch.tensor(v) for k, v in take_tensors(folder).items()}
    tied = tensors.pop("backbone.embeddings.weight")
    tensors |= {"backbone.embedding.weight": tied, "lm_head.weight": tied}
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(STATE_SPACES_TINY))


def to_shards(folder):
    tensors = take_tensors(folder)
    weight_map = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        part = {name: tensor for name, tensor in tensors.items() if weight_map[name] == file}
        safetensors.numpy.save_file(part, folder / file)
    (folder / "consolidated.safetensors").write_bytes(b"a second copy, which must not be opened")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def to_indented_tokenizer(folder):
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=7))


def to_mlx(folder):
    def turn(tensors):
        tensors |= {k: v.transpose(0, 2, 1).copy() for k, v in tensors.items() if v.ndim == 3}

    edit_tensors(folder, turn)


@pytest.mark.parametrize(
    "resave",
    [
        to_state_spaces,
        to_shards,
        to_mlx,
        to_indented_tokenizer,
        lambda folder: edit_config(folder, time_step_min=0.5),
        lambda folder: edit_config(folder, time_step_limit=[0.0, math.inf]),
        lambda folder: edit_config(folder, time_step_limit=[0.0, {"__float__": "Infinity"}]),
    ],
    ids=["state-spaces", "shards", "mlx", "tokenizer", "time_step_min", "Infinity", "__float__"],
)
def test_the_same_model_saved_another_way_has_the_same_values(tiny_model, folder, resave):
    resave(folder)
    original, resaved = find_model(str(tiny_model)), find_model(str(folder))
    assert resaved.config == TINY
    assert resaved.digest == original.digest
    for name in TINY.tensor_shapes():
        np.testing.assert_array_equal(resaved.weights[name], original.weights[name])


def test_bfloat16_is_read(folder):
    tensors = {k: v.astype(ml_dtypes.bfloat16) for k, v in take_tensors(folder).items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    name = "backbone.norm_f.weight"
    assert find_model(str(folder)).weights[name].tolist() == tensors[name].astype(float).tolist()


def test_one_changed_value_is_another_model(tiny_model, folder):
    assert find_model(str(folder)).digest == find_model(str(tiny_model)).digest
    edit_tensors(folder, lambda tensors: tensors["backbone.layers.1.mixer.D"].put(0, 9))
    assert find_model(str(folder)).digest != find_model(str(tiny_model)).digest


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_pickle_of_any_type_and_layout_keeps_its_values(folder, dtype, is_zip):
    tensors = {k: torch.tensor(v).to(dtype) for k, v in take_tensors(folder).items()}
    by_columns = {k: v.transpose(0, -1).contiguous().transpose(0, -1) for k, v in tensors.items()}
    torch.save(by_columns, folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    weights = find_model(str(folder)).weights
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(weights[name], tensor.float())


def test_converting_a_pickle_copies_no_tensor(tmp_path):
    folder = write_model(tmp_path, tiny(d_model=128, layers=16, heads=16))
    tensors = {k: torch.tensor(v) for k, v in take_tensors(folder).items()}
    torch.save(tensors, path := folder / "pytorch_model.bin")
    weights = find_model(str(folder)).weights
    tracemalloc.start()
    try:
        _ = weights["backbone.norm_f.weight"]
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_a_pickle_without_torch_names_the_extra(folder, tmp_path, monkeypatch):
    to_state_spaces(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(StatecacheError, match=r"statecache\[torch\]"):
        _ = find_model(str(folder)).digest


def test_a_pickle_is_converted_once_and_then_torch_is_not_imported(cli, folder):
    to_state_spaces(folder)
    cli.model = folder
    cli.encode({"a.txt": "The ferry leaves at dawn."})
    imports = cli("query", "ferry?", python=("-X", "importtime", "-m", "statecache")).stderr
    assert "| statecache.cli\n" in imports
    assert " torch\n" not in imports


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("layer", "Mamba3"),
        ("D_has_hdim", True),
        ("norm_before_gate", True),
        ("rmsnorm", False),
        ("d_ssm", 32),
        ("bias", True),
        ("d_intermediate", 64),
        ("rms_norm", False),
        ("attn_layer_idx", [1]),
    ],
)
def test_a_variant_that_is_not_implemented_is_refused_by_name(key, value):
    ssm_cfg = STATE_SPACES_TINY["ssm_cfg"] | {key: value}
    with pytest.raises(UnsupportedModelError, match=key):
        parse_config(STATE_SPACES_TINY | {"ssm_cfg": ssm_cfg, key: value})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("[1"), "does not describe"),
        (lambda f: edit_config(f, num_heads="four"), "does not describe"),
        (lambda f: edit_config(f, state_size=8), "has shape"),
        (lambda f: edit_config(f, num_hidden_layers=3), "has no tensor"),
        (lambda f: edit_config(f, num_hidden_layers=1), "does not use"),
        (lambda f: edit_config(f, vocab_size=300), "tokenizer"),
        (lambda f: (f / "tokenizer.json").unlink(), "tokenizer.json"),
        (take_tensors, "lacks its weights"),
        (lambda f: (f / "model.safetensors").write_bytes(b"version git-lfs"), "damaged"),
        (lambda f: (take_tensors(f), (f / "pytorch_model.bin").write_text("x")), "damaged"),
        (lambda f: edit_tensors(f, lambda t: t["backbone.norm_f.weight"].fill(np.nan)), "finite"),
    ],
)
def test_a_broken_checkpoint_is_explained(folder, damage, message):
    damage(folder)
    with pytest.raises(ModelError, match=message):
        _ = find_model(str(folder)).digest


def test_a_hub_model_is_pinned_by_commit_and_borrows_the_neox_tokenizer(cli, tmp_path):
    def publish(repository, commit):
        root = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        (root / "refs").mkdir(parents=True, exist_ok=True)
        (root / "refs" / "main").write_text(commit)
        (root / "snapshots" / commit).mkdir(parents=True)
        return root / "snapshots" / commit

    def publish_model(commit, seed):
        snapshot = write_model(publish("lab/tiny", commit), tiny(vocab_size=50288), seed)
        (snapshot / "tokenizer.json").unlink()

    publish_model("a" * 40, seed=0)
    shutil.copy(cli.model / "tokenizer.json", publish("EleutherAI/gpt-neox-20b", "c" * 40))
    cli.env, cli.model = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}, "lab/tiny"
    cli.encode({"a.txt": "The ferry leaves at dawn."})

    publish_model("b" * 40, seed=1)
    assert cli.encode({"b.txt": "It returns at dusk."})["chunks"]["encoded"] == 1
    assert cli.json("status")["model"] == "lab/tiny@" + "a" * 40
    cli.fails("query", "ferry?", "--model", "lab/tiny@" + "b" * 40, exit=6)
    assert "could not be downloaded" in cli.fails(
        "encode", "docs", "--store", "s", "--model", "lab/absent", exit=1
    )


@pytest.mark.parametrize(
    ("name", "d_model", "layers", "parameters"),
    [("mamba2-130m", 768, 24, 128_989_632), ("mamba2-2.7b", 2560, 64, 2_702_599_680)],
)
def test_published_configs_give_the_published_sizes(name, d_model, layers, parameters):
    raw = {
        "d_model": d_model,
        "n_layer": layers,
        "vocab_size": 50277,
        "ssm_cfg": {"layer": "Mamba2"},
    }
    config = parse_config(STATE_SPACES_TINY | raw)
    assert config == PUBLISHED_SHAPES[name]
    assert sum(map(math.prod, config.tensor_shapes().values())) == parameters


@pytest.mark.parametrize("other", [tiny(d_state=8), family("mamba"), family("llama")])
def test_layers_of_one_kind_must_be_alike(other):
    with pytest.raises(UnsupportedModelError, match="different sizes"):
        replace(TINY, blocks=TINY.blocks + other.blocks)


def test_the_packaged_reader_is_whole_and_keeps_to_its_limit():
    reader = read_reader(folder := ASSETS / "reader")
    base = published()[reader.base.partition("@")[0]].shape
    reader.require_fit(base)
    assert all(part is not None for part in read_weigher(folder, base.d_model))
    assert sum(file.stat().st_size for file in folder.iterdir()) < 25e6


def test_the_builtin_model_keeps_to_its_limits():
    assert sum(file.stat().st_size for file in (ASSETS / "builtin").iterdir()) < 30e6
    assert 2 * sum(map(math.prod, recurrent_shapes(find_model("builtin").config))) <= 1e6
