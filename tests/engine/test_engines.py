"""Both engines, in fp32, against transformers and against themselves."""

from copy import deepcopy

import numpy as np
import pytest
from support import (
    BACKENDS,
    TINY,
    edit_config,
    edit_tensors,
    family,
    log_softmax,
    parts_of,
    random_state,
    random_tokens,
    tiny,
    transformers_logprobs,
    unpack,
    write_model,
)

from statecache.codec.packing import PACKERS, pack
from statecache.compose.mixing import compose
from statecache.engine.plan import open_engine
from statecache.model.folder import find_model
from statecache.model.state import State, zero_state
from statecache.settings import Settings

pytestmark = pytest.mark.parametrize("backend", BACKENDS)

VARIANTS = {
    "plain": {},
    "two groups": {"groups": 2},
    "untied head": {"tied": False},
    "no conv bias, short conv": {"conv_bias": False, "d_conv": 2},
    "a dt limit that binds": {"dt_min": 0.06, "dt_max": 0.09},
}


def engine_for(folder, backend):
    settings = Settings(backend=backend, precision="fp32", device="cpu", threads=2)
    engine = open_engine(find_model(str(folder)).weights, settings)
    assert engine.backend == backend
    return engine


def all_logprobs(folder, backend, tokens):
    start = zero_state(find_model(str(folder)).config)
    return log_softmax(engine_for(folder, backend).stream(start).feed(tokens, len(tokens)))


def assert_same_state(actual, expected):
    for name, wanted in parts_of(expected).items():
        np.testing.assert_allclose(
            parts_of(actual)[name], wanted, rtol=1e-4, atol=1e-4, err_msg=name
        )


@pytest.mark.parametrize("changes", VARIANTS.values(), ids=VARIANTS)
def test_agrees_with_transformers(tmp_path, backend, changes):
    folder, tokens = write_model(tmp_path, tiny(**changes)), random_tokens(600)
    expected = transformers_logprobs(folder, tokens)
    np.testing.assert_allclose(all_logprobs(folder, backend, tokens), expected, atol=1e-3)


def test_norm_before_gate_in_a_transformers_config_is_ignored(tmp_path, backend):
    folder, tokens = write_model(tmp_path, tiny(groups=2)), random_tokens(30)
    expected = transformers_logprobs(folder, tokens)
    edit_config(folder, norm_before_gate=True)
    np.testing.assert_allclose(all_logprobs(folder, backend, tokens), expected, atol=1e-3)


def test_a_ragged_batch_equals_each_chunk_alone(tiny_model, backend):
    engine = engine_for(tiny_model, backend)
    batch = [random_tokens(length, seed=length) for length in (1, 2, 3, 5, 300, 700)]
    starts = [random_state(TINY, seed) for seed in range(len(batch))]
    together = engine.read(batch, starts)
    for seed, (tokens, state) in enumerate(zip(batch, together, strict=True)):
        assert_same_state(starts[seed], random_state(TINY, seed))  # left as it was
        assert_same_state(state, engine.read([tokens], [starts[seed]])[0])


@pytest.mark.parametrize("length", [1, 2, 20])
def test_a_question_from_a_cached_chunk_equals_one_pass(tiny_model, backend, length):
    engine, chunk, question = (
        engine_for(tiny_model, backend),
        random_tokens(90),
        random_tokens(length, 1),
    )
    expected = transformers_logprobs(tiny_model, chunk + question)[-length:]
    [state] = engine.read([chunk], [zero_state(TINY)])
    forgetful = deepcopy(state)
    forgetful.recurrent.ssm.fill(0)

    cached, zeroed = (
        log_softmax(engine.stream(s).feed(question, length)) for s in (state, forgetful)
    )
    np.testing.assert_allclose(cached, expected, atol=1e-3)
    assert np.abs(zeroed - expected)[-1].max() > 0.05


@pytest.mark.parametrize("length", [15, 16, 17, 31, 32, 33, 63, 64, 65, 129])
def test_lengths_around_a_block_equal_a_token_by_token_loop(tiny_model, backend, length):
    engine, tokens = engine_for(tiny_model, backend), random_tokens(length)
    stepped, log_decay = random_state(TINY), 0
    for token in tokens:
        [stepped] = engine.read([[token]], [stepped])
        log_decay += stepped.recurrent.log_decay
    [scanned] = engine.read([tokens], [random_state(TINY)])
    assert_same_state(scanned, State(stepped.recurrent._replace(log_decay=log_decay)))


def test_decays_of_exactly_zero_and_one_stay_finite(tmp_path, backend):
    def extremes(tensors):
        for layer in range(TINY.layers):
            tensors[f"backbone.layers.{layer}.mixer.A_log"][:2] = (20, -20)

    edit_tensors(write_model(tmp_path), extremes)
    engine, tokens = engine_for(tmp_path, backend), random_tokens(100)
    [state] = engine.read([tokens[:40]], [random_state(TINY)])
    assert all(np.isfinite(part).all() for part in state.recurrent)
    assert np.exp(state.recurrent.log_decay[:, :2]).tolist() == [[0, 1]] * TINY.layers

    stream = engine.stream(zero_state(TINY))
    stepped = log_softmax(np.concatenate([stream.feed([token]) for token in tokens]))
    np.testing.assert_allclose(all_logprobs(tmp_path, backend, tokens), stepped, atol=1e-3)


def test_a_reading_holds_the_state_and_the_last_residual(tiny_model, backend):
    engine, start = engine_for(tiny_model, backend), random_state(TINY)
    chunks = [random_tokens(length, seed=length) for length in (1, 600, 129, 512)]
    weights = find_model(str(tiny_model)).weights
    readings = engine.encode(iter(chunks), start, "fp32")
    for tokens, (packed, summary) in zip(chunks, readings, strict=True):
        assert_same_state(unpack(packed), *engine.read([tokens], [start]))
        stream = engine.stream(random_state(TINY))
        logits = stream.feed(tokens)[0]
        np.testing.assert_allclose(stream.summary(), summary, atol=1e-3)
        normed = summary / np.sqrt(np.mean(summary**2)) * weights["backbone.norm_f.weight"]
        head = weights["backbone.embeddings.weight"]
        np.testing.assert_allclose(head @ normed, logits, atol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "axes"), [("f2", None), ("f2", -2), ("i1", -2), ("i1", (-2, -1)), ("f4", -2)], ids=str
)
def test_a_new_codec_needs_nothing_of_an_engine(tmp_path, backend, monkeypatch, dtype, axes):
    def novel(part, values, threads):
        if axes is None:
            return {part: values.astype(dtype)}
        scale = np.abs(values).max(axes, keepdims=True, initial=1e-9) / np.float32(127)
        return {part: (values / scale).round().astype(dtype), f"{part}_scale": scale}

    def logits_after(chunks):
        return engine.stream(compose("picaso-r", chunks, np.float32([1, 3]), None)).feed([5, 6])

    monkeypatch.setitem(PACKERS, "novel", novel)
    config, chunks = family("granite"), [random_tokens(9), random_tokens(5, seed=1)]
    engine = engine_for(write_model(tmp_path, config), backend)
    packed = [reading.packed for reading in engine.encode(chunks, zero_state(config), "novel")]
    assert {it[part].dtype for it in packed for part in ("ssm", "conv", "keys")} == {
        np.dtype(dtype)
    }
    exact = [pack(unpack(it), "fp32") for it in packed]
    np.testing.assert_allclose(logits_after(packed), logits_after(exact), atol=1e-4)
