"""`statecache models`, and the presets that it lists."""

import json
import math

import pytest
from support import REPOSITORY, family, write_files, write_model

from statecache.codec.packing import pack, packed_bytes
from statecache.model.published import published
from statecache.model.state import zero_state
from statecache.settings.overrides import presets, read_settings
from statecache.store.shard_files import size_of


def test_it_lists_sizes_and_what_is_here_without_the_network(cli):
    shards = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})
    cached = {
        "Qwen--Qwen3-0.6B/snapshots/a/model.safetensors": "",
        "Qwen--Qwen2.5-0.5B-Instruct/snapshots/a/config.json": "",
        "HuggingFaceTB--SmolLM2-135M-Instruct/snapshots/another/model.safetensors": "",
        "HuggingFaceTB--SmolLM2-360M-Instruct/snapshots/another/model.safetensors": "",
        "tiiuae--falcon-mamba-7b-instruct/snapshots/a/model.safetensors.index.json": shards,
        "tiiuae--falcon-mamba-7b-instruct/snapshots/a/1.safetensors": "",
    }
    write_files(cli.folder / "hub", {f"models--{path}": text for path, text in cached.items()})
    cli.env = {"HF_HUB_CACHE": str(cli.folder / "hub"), "HF_HUB_OFFLINE": "1"}
    listed = {it["name"]: it for it in cli.json("models")["models"]}
    assert {*listed} == {"reader", "builtin", *presets()}
    here = {name for name, it in listed.items() if it["downloaded"]}
    assert here == {"builtin", "qwen3-0.6b", "smollm2-135m"}
    assert listed["builtin"]["download_bytes"] == listed["builtin"]["token_bytes"] == 0
    assert listed["qwen3-0.6b"]["token_bytes"] == 28 * 8 * 128 * 2
    assert listed["reader"]["token_bytes"] < listed["smollm2-135m"]["token_bytes"]

    [row] = (line for line in cli("models").stdout.splitlines() if "qwen3" in line)
    assert row.split()[:5] == ["--config", "qwen3-0.6b", "1.5", "GB", "yes"]


@pytest.mark.parametrize("name", ["mamba", "qwen3", "granite", "falcon-h1"])
@pytest.mark.parametrize("codec", ["fp16", "int8"])
def test_the_sizes_are_those_of_a_packed_state(name, codec):
    fixed, by_token = packed_bytes(family(name), codec)
    assert fixed + 7 * by_token == size_of(pack(zero_state(family(name), 7), codec))


@pytest.mark.parametrize("hub_id", [name for name, it in published().items() if it.config])
def test_a_download_is_as_large_as_its_shapes_imply(hub_id):
    model = published()[hub_id]
    sizes = [math.prod(shape) for shape in model.shape.tensor_shapes().values()]
    possible = 2 * sum(sizes), 4 * sum(sizes), 2 * (sum(sizes) + sizes[0])
    assert model.download_mb in [round(size / 1e6) for size in possible]


def test_a_preset_is_named_from_any_folder_and_a_file_outranks_it(cli):
    cli.model = write_model(cli.folder / "model", family("falcon-h1"))
    cli.encode({"a.txt": "The ferry leaves at dawn."}, "--config", "mamba2-2.7b")
    assert cli.json("status")["chunk_tokens"] == 512
    write_files(cli.folder, {"mamba2-2.7b": "chunk_token = 64"})
    assert "not a setting" in cli.fails("status", "--config", "mamba2-2.7b", exit=2)


def test_every_preset_of_the_repository_is_in_the_package():
    for path in {*REPOSITORY.glob("configs/*.toml")} - {REPOSITORY / "configs/builtin.toml"}:
        assert read_settings(path) == read_settings(presets()[path.stem])
