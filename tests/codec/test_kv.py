"""The codec `auto` for keys and values: what it keeps, what it takes, and in a store."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from support import BACKENDS, family, json_lines, sentences, write_model

from statecache import kernels
from statecache.arrays import rotated
from statecache.codec.auto import Auto
from statecache.codec.kv import KVCodec, KVMoments
from statecache.codec.packing import pack_parts, unpack_part
from statecache.ingest.kv_probes import SAMPLE_CHUNKS
from statecache.model.layers import Hybrid
from statecache.model.state import kv_shape, recurrent_shapes
from statecache.progress import SILENT
from statecache.query.states import Misses, StateLoader
from statecache.session import Session
from statecache.settings.overrides import Overrides
from statecache.store.calibrations import SAMPLE_TEXTS
from statecache.store.shard_files import size_of
from statecache.store.store import Store

LLAMA = family("llama")
READER = replace(LLAMA, hybrid=Hybrid((1, 2), (0, 3), 4))
SIZE = LLAMA.attention.head_dim


def chunk(config, tokens, seed, key_rank=SIZE):
    """Before they are rotated, its keys are a large mean plus `key_rank` directions."""
    rng, shape = np.random.default_rng(seed), kv_shape(config, tokens)
    keys, values = rng.standard_normal((2, *shape), np.float32)
    keys[..., key_rank:] = 0
    angles = (7 + np.arange(tokens))[:, None] * np.array(config.attention.frequencies)
    parts = {"keys": rotated(keys + 3, angles.astype(np.float32)), "values": values}
    if config.hybrid:
        ssm, conv, log_decay = (rng.normal(size=it) for it in recurrent_shapes(config))
        counts = rng.uniform(0.5, 9, ssm[:, :, -1:].shape)
        ssm[:, :, -1] = 1
        parts |= {"ssm": ssm * counts, "conv": conv, "log_decay": log_decay}
    return pack_parts({name: it.astype(np.float32) for name, it in parts.items()}, "int8")


def profile_of(config, sensitivity=1.0, **kind):
    moments = KVMoments(config)
    for seed in range(60):
        moments.add(chunk(config, 20, seed, **kind))
    heads = 2 * np.prod(kv_shape(config, 1)[:2])
    return moments.profile(
        {
            "kv": np.ones((heads, 1, 1)) * sensitivity * np.eye(SIZE),
            "ssm": np.ones((2, 1, 1)) * np.eye(SIZE),
        }
    )


def errors(codec, packed, part):
    return unpack_part(codec.decode(codec.encode(packed)), part) - unpack_part(packed, part)


@pytest.mark.parametrize("config", [LLAMA, READER], ids=["transformer", "reader"])
@pytest.mark.parametrize("tokens", [1, 8, 15, 16, 17, 100])
def test_a_chunk_comes_back_as_int8_in_no_more_than_was_planned(config, tokens):
    auto = Auto.from_bytes(Auto(kv=KVCodec.allocated(profile_of(config), 0.02)).to_bytes())
    packed, (fixed, per_token) = chunk(config, tokens, 99), auto.packed_bytes(config)
    coded = auto.kv.encode(packed)
    assert 0 <= fixed + tokens * per_token - size_of(coded) <= tokens
    back = auto.kv.decode(coded)
    assert {name: (it.shape, it.dtype) for name, it in back.items()} == {
        name: (it.shape, it.dtype) for name, it in packed.items()
    }
    assert 0.018 < auto.kv.expected_loss() <= 0.02
    for part in ("keys", "values"):
        assert np.mean(errors(auto.kv, packed, part) ** 2) < 0.04
    if config.hybrid:
        assert np.std(errors(auto.kv, packed, "ssm")) < 0.15 * np.std(unpack_part(packed, "ssm"))
        np.testing.assert_equal(back["log_decay"], packed["log_decay"])


def test_a_keys_position_and_mean_cost_nothing():
    codec = KVCodec.allocated(profile_of(LLAMA, key_rank=2), 0.01)
    of_keys, of_values = np.split(np.count_nonzero(codec.bits["kv"], axis=1), 2)
    assert ({*of_keys}, {*of_values}) == ({2}, {SIZE})
    assert np.std(errors(codec, chunk(LLAMA, 90, 99, key_rank=2), "keys")) < 0.1


def test_errors_go_where_the_model_is_least_sensitive():
    codec = KVCodec.allocated(profile_of(LLAMA, sensitivity=np.arange(SIZE) == 5), 0.05)
    by_channel = errors(codec, chunk(LLAMA, 90, 99), "values").std((0, 1, 2))
    assert by_channel[5] < np.delete(by_channel, 5).min() / 3


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_few_bits_add_noise_but_shrink_nothing(bits):
    profile, packed = profile_of(LLAMA), chunk(LLAMA, 90, 99)
    codec = KVCodec(profile, {"kv": np.full(profile.bases["kv"].importance.shape, bits, np.int8)})
    values = unpack_part(packed, "values")
    assert abs(np.vdot(values, errors(codec, packed, "values"))) < 0.02 * np.vdot(values, values)


def test_the_kernels_decode_what_numpy_does(monkeypatch):
    codec = KVCodec.allocated(profile_of(READER), 0.05)
    coded = codec.encode(chunk(READER, 37, 99))
    fast = codec.decode(coded, threads=2)
    monkeypatch.setattr(kernels, "_BUILT", False)
    plain = codec.decode(coded)
    for part in ("keys", "values", "ssm"):
        step = plain[f"{part}_scale"].max()
        np.testing.assert_allclose(
            unpack_part(fast, part), unpack_part(plain, part), atol=1.1 * step
        )


def texts(count):
    return {"a.jsonl": json_lines(*({"text": it} for it in sentences(count, Random(0), words=30)))}


def first_logprobs(cli, *options):
    asked = "query", sentences(1, Random(0))[0], "--trace", "--decode", "free", "--max-tokens", "1"
    return dict(cli.json(*asked, *options)["trace"]["first_logprobs"])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_transformers_store_shrinks_and_a_miss_answers_as_a_stored_state_does(
    cli, tiny_llama, backend
):
    cli.model, cli.env = tiny_llama, {"STATECACHE_BACKEND": backend, "STATECACHE_THREADS": "1"}
    cli.encode(texts(SAMPLE_CHUNKS), "--codec", "int8", "--store", "plain")
    cli.encode({})
    status, plain = cli.json("status"), cli.json("status", "--store", "plain")
    assert status["calibration"] == "corpus"
    assert status["bytes"]["states"] < 0.8 * plain["bytes"]["states"]

    coded, exact = first_logprobs(cli), first_logprobs(cli, "--store", "plain")
    nothing, best = first_logprobs(cli, "--compose", "none"), max(exact, key=exact.get)
    assert 0 < abs(coded[best] - exact[best]) < abs(nothing.get(best, -99) - exact[best]) / 4
    cli("encode", "--max-state-size", "0")
    assert first_logprobs(cli) == pytest.approx(coded, abs=0.02 * (backend == "reference"))


def test_a_miss_outlasts_a_calibration_that_is_dropped_while_it_is_read(cli, tiny_llama):
    cli.model = tiny_llama
    cli.encode(texts(SAMPLE_CHUNKS), "--max-state-size", "0")
    session = Session.open(cli.store, Overrides(), print)
    states, encoder = StateLoader(session.store, session.encoder, SILENT), session.encoder
    with session.store.transaction():
        chunk = session.store.chunks.by_text(1)
    read_chunks = encoder.read_chunks

    def interrupted(*arguments):
        for made in read_chunks(*arguments):
            with Store.writing(cli.store, print) as store, store.transaction():
                store.calibrations.drop()
            states.usable([chunk], "skip")  # another question, whose turn comes meanwhile
            yield made

    encoder.read_chunks = interrupted
    [packed] = states.packed([chunk], Misses(), on_host=True)
    assert packed["keys"].shape[-2] == chunk.tokens


def test_a_size_bounds_a_transformers_full_chunk(cli, tiny_llama):
    cli.model = tiny_llama
    cli.encode(texts(SAMPLE_CHUNKS), "--chunk-tokens", "96", "--codec-size", "2000")
    assert 1700 < cli.json("status")["state_bytes"] <= 2000


def test_a_hybrid_codes_both_kinds_of_memory(cli):
    cli.model = write_model(cli.folder / "model", family("granite"))
    cli.encode(texts(SAMPLE_TEXTS))
    [shard] = (it for it in cli.store.glob("shards/*") if b"kv_planes" in it.read_bytes())
    assert b"/planes" in shard.read_bytes()
    assert b"/keys" not in shard.read_bytes()
    stored = first_logprobs(cli)
    cli("encode", "--max-state-size", "0")
    assert first_logprobs(cli) == stored


@pytest.mark.slow
def test_smollm2_still_reads_prose_after_calibrating_on_short_rows(cli):
    cli.model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    rows = ({"text": f"Order {n}: {n % 7} units, paid."} for n in range(SAMPLE_CHUNKS))
    cli.encode({"orders.jsonl": json_lines(*rows)})
    cli.encode({"a.txt": "The old mill at Harrowgate was sold to the Penrose brewery in 1911."})
    assert cli.json("status")["calibration"] == "corpus"
    answer = cli.json("query", "Who bought the old mill?", "-k", "1", "--max-tokens", "24")
    assert "Penrose" in answer["answer"]
