"""A reader's forward pass: head states, the adapter, and the two back ends."""

import numpy as np
import pytest
from support import (
    BACKENDS,
    log_softmax,
    needs_kernels,
    random_tokens,
    transformers_logprobs,
    write_tiny_reader,
)

from statecache.codec.packing import unpack_part
from statecache.compose.head_states import as_tokens, chunk_state
from statecache.compose.mixing import add_up, compose
from statecache.engine.plan import engine_for
from statecache.model.folder import find_model
from statecache.model.state import zero_state
from statecache.settings import Settings

PREFIX, QUESTION = random_tokens(3, seed=1), random_tokens(7, seed=2)
CHUNKS = [random_tokens(length, seed=length) for length in (1, 70, 33)]


@pytest.fixture(scope="module")
def model(tmp_path_factory, tiny_llama):
    return find_model(str(write_tiny_reader(tmp_path_factory.mktemp("reader"), tiny_llama)))


def open_with_prefix(model, backend):
    engine = engine_for(model, Settings(backend=backend, precision="fp32", device="cpu", threads=1))
    return engine, engine.read([PREFIX], [zero_state(model.config)])[0]


def composed(engine, prefix, chunks, relevance, codec="fp32", method="picaso-r"):
    states = [reading.packed for reading in engine.encode(chunks, prefix, codec)]
    return compose(method, states, np.array(relevance, np.float32), prefix)


@pytest.mark.parametrize("length", [1, 40])
def test_a_head_state_is_what_the_recurrence_leaves(model, length):
    memory = model.reader.memory
    keys, values = np.random.default_rng(0).standard_normal((2, 2, length, 8), np.float32)
    states, log_decays = chunk_state(memory, keys, values)
    for head in range(2):
        S, decay = np.zeros((9, 4)), 1.0
        for k, v in zip(keys[head], values[head] / memory.unit[head], strict=True):
            B = np.exp(log_softmax(k @ memory.W_B[head] + memory.B_bias[head]))
            dt = np.log1p(np.exp(v @ memory.w_dt[head] + memory.dt_bias[head]))
            a = np.exp(-dt * np.exp(memory.A_log[head]))
            S, decay = a * S + dt * np.outer([*v, 1], B), a * decay
        np.testing.assert_allclose(states[head], S, atol=1e-4)
        assert np.exp(log_decays[head]) == pytest.approx(decay, rel=1e-4)


def test_attending_to_a_states_columns_reads_it_as_linear_attention_does():
    rng = np.random.default_rng(0)
    state, unit = rng.uniform(0.1, 2, (1, 9, 4)), np.array([3.0])
    state[..., 2] = 0  # a column that nothing was written to
    scores = rng.standard_normal(4)
    values, bias = as_tokens(state, unit)
    read = state[0] @ np.exp(scores)
    found = np.exp(log_softmax(scores + bias[0])) @ values[0]
    np.testing.assert_allclose(found, unit * read[:-1] / read[-1])


@pytest.mark.parametrize("backend", BACKENDS)
def test_with_every_head_kept_and_no_adapter_it_is_its_base(tmp_path, tiny_llama, backend):
    whole = write_tiny_reader(tmp_path, tiny_llama, kv_heads=(0, 1, 2, 3), adapter=0)
    engine, prefix = open_with_prefix(find_model(str(whole)), backend)
    [logits] = engine.stream(composed(engine, prefix, CHUNKS[1:2], [1])).feed(QUESTION)
    expected = transformers_logprobs(tiny_llama, PREFIX + CHUNKS[1] + QUESTION)[-1]
    np.testing.assert_allclose(log_softmax(logits), expected, atol=1e-3)


@needs_kernels
@pytest.mark.parametrize("codec", ["fp32", "fp16", "int8"])
def test_the_native_kernels_equal_the_reference(model, codec):
    reference, prefix = open_with_prefix(model, "reference")
    native = open_with_prefix(model, "native")[0]
    start = composed(reference, prefix, CHUNKS, [0.2, 0.3, 0.5], codec)
    results, cached = [], len(PREFIX) + sum(map(len, CHUNKS))
    for engine in (reference, native):
        stream = engine.stream(start)
        stream.feed(QUESTION[:2], last=0)
        attending = stream.feed_attending(QUESTION[2:], np.arange(cached), cached)
        results.append([attending, stream.fork().feed([5, 6], last=2)])
    assert (reference.adapted.backend, native.adapted.backend) == ("reference", "native")
    assert results[0][0].shape == (4, 5, cached)
    for expected, found in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_states_and_their_method_shape_the_answer(model, backend):
    engine, prefix = open_with_prefix(model, backend)
    starts = [composed(engine, prefix, CHUNKS, [1, 1, 1], method=it) for it in ("picaso-r", "max")]
    starts.append(add_up(starts[0])._replace(recurrent=None))
    logits, *others = (engine.stream(start).feed(QUESTION) for start in starts)
    assert all(np.abs(logits - other).max() > 1e-3 for other in others)


@pytest.mark.parametrize("backend", BACKENDS)
def test_reading_a_chunk_leaves_what_encoding_it_stores(model, backend):
    engine, prefix = open_with_prefix(model, backend)
    [state], [stored] = (
        engine.read(CHUNKS[1:2], [prefix]),
        engine.encode(CHUNKS[1:2], prefix, "fp32"),
    )
    assert stored.packed["keys"].shape == (1, 2, len(CHUNKS[1]), 8)
    for part, values in (state.recurrent._asdict() | state.attended.runs[-1].parts).items():
        np.testing.assert_allclose(values, unpack_part(stored.packed, part), atol=1e-5)
    assert "adapted" not in vars(engine)
