"""What the torch engines do beside the model: packing, mixing, keeping states, and batching."""

import numpy as np
import pytest
import torch
from support import CODECS, TINY, random_state, random_tokens

from statecache.codec.packing import pack
from statecache.compose.mixing import add_up, compose
from statecache.engine.nn import packing
from statecache.engine.nn.engine import MIXED_AT_ONCE, TorchEngine, in_batches
from statecache.engine.nn.transfer import ResidentStates
from statecache.errors import ModelError, StatecacheError
from statecache.model.folder import find_model


@pytest.fixture
def engine(tiny_model, device):
    return TorchEngine(find_model(str(tiny_model)).weights, device, "fp32", 1)


def packed_states(count, codec="int8"):
    return [pack(random_state(TINY, seed), codec) for seed in range(count)]


def mixture_of(states, keys=(), prefix=None):
    return compose("picaso-r", states, np.linspace(1, 2, len(states)), prefix, keys)


def keep_at_most(engine, count):
    state_bytes = sum(part.nbytes for part in packed_states(1)[0].values())
    engine.residents = ResidentStates(engine.device, count * state_bytes, threads=2)


def fail_above(engine, monkeypatch, max_chunks):
    """Makes larger batches run out of memory. Returns the sizes that are tried."""
    sizes, forward = [], engine.model.forward

    def limited(tokens, *rest):
        sizes.append(len(tokens))
        if len(tokens) > max_chunks:
            raise torch.OutOfMemoryError
        return forward(tokens, *rest)

    monkeypatch.setattr(engine.model, "forward", limited)
    return sizes


@pytest.mark.parametrize("codec", CODECS)
def test_packing_gives_the_bytes_of_the_codec(codec, device):
    state = random_state(TINY)
    state.recurrent.ssm[0, 0, :, :3] *= np.float32([0, 1e-42, 1e30])
    state.recurrent.ssm[1, 1] = 0
    packed = {}
    for part, values in state.recurrent._asdict().items():
        packed |= packing.pack_part(part, torch.tensor(values, device=device), codec)
    expected = pack(state, codec)
    assert packed.keys() == expected.keys()
    for name, part in packed.items():
        # A GPU divides by a constant through its reciprocal, which can move the last bit.
        np.testing.assert_allclose(part.cpu().numpy(), expected[name], 2e-7, strict=True)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_state_that_is_not_finite_is_refused(engine, codec, value):
    start = random_state(TINY)
    start.recurrent.ssm[-1, 0, 0, 0] = value
    with pytest.raises(ModelError, match="not finite"):
        list(engine.encode([[5, 6]], start, codec))


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("count", [1, MIXED_AT_ONCE + 1])
def test_mixing_equals_the_sum_in_numpy(engine, codec, count):
    mixture = mixture_of(packed_states(count, codec), prefix=random_state(TINY, 99))
    memory, expected = engine.stream(mixture).memory.states, add_up(mixture).recurrent
    np.testing.assert_allclose(memory.ssm[0].cpu(), expected.ssm, atol=1e-5)
    np.testing.assert_allclose(memory.conv[0].cpu(), expected.conv, atol=1e-5)


def test_the_most_recently_used_states_stay_and_mix_as_before(engine):
    keep_at_most(engine, 2)
    a, b, c = packed_states(3)
    engine.stream(mixture_of([a, b, a], ["a", "b", "a"]))
    mixed = engine.stream(mixture_of([engine.resident("a"), c], ["a", "c"])).memory.states
    assert [key for key in "abc" if engine.resident(key)] == ["a", "c"]
    np.testing.assert_allclose(
        mixed.ssm[0].cpu(), add_up(mixture_of([a, c])).recurrent.ssm, atol=1e-5
    )


def test_a_mixture_may_be_larger_than_what_can_stay(engine):
    keep_at_most(engine, 1)
    mixture = mixture_of(packed_states(3), ["a", "b", "c"])
    mixed = engine.stream(mixture).memory.states
    assert [key for key in "abc" if engine.resident(key)] == ["c"]
    np.testing.assert_allclose(mixed.ssm[0].cpu(), add_up(mixture).recurrent.ssm, atol=1e-5)


def test_batches_keep_order_and_count_their_padding():
    chunks = [[0] * length for length in (2, 2, 2, 2, 5, 1, 30, 1)]
    batches = in_batches(lambda batch: list(map(len, batch)), chunks, 3, 10, lambda: False)
    assert list(batches) == [[2, 2, 2], [2, 5], [1], [30], [1]]


def test_running_out_of_memory_halves_the_batch_for_good(engine, monkeypatch):
    chunks, start = [random_tokens(n, n) for n in range(1, 10)], random_state(TINY)
    expected = list(engine.encode(chunks, start, "fp32"))
    sizes = fail_above(engine, monkeypatch, max_chunks=3)
    for actual, wanted in zip(engine.encode(chunks, start, "fp32"), expected, strict=True):
        np.testing.assert_allclose(actual.packed["ssm"], wanted.packed["ssm"], atol=1e-4)
    assert sizes == [9, 4, 2, 2, 2, 2, 1]


def test_reading_in_smaller_batches_keeps_each_start(engine, monkeypatch):
    batch, starts = [[5], [6, 7], [8]], [random_state(TINY, seed) for seed in range(3)]
    expected = engine.read(batch, starts)
    fail_above(engine, monkeypatch, max_chunks=1)
    for actual, wanted in zip(engine.read(batch, starts), expected, strict=True):
        np.testing.assert_allclose(actual.recurrent.ssm, wanted.recurrent.ssm, atol=1e-4)


def test_kept_states_go_before_the_batch_shrinks(engine, monkeypatch):
    keep_at_most(engine, 1)
    engine.stream(mixture_of(packed_states(1), ["a"]))
    sizes = fail_above(engine, monkeypatch, max_chunks=1)
    list(engine.encode([[5], [6]], random_state(TINY), "int8"))
    assert (sizes, engine.resident("a")) == ([2, 2, 1, 1], None)


def test_no_room_for_one_chunk_or_question_is_a_clear_error(engine, monkeypatch):
    fail_above(engine, monkeypatch, max_chunks=0)
    with pytest.raises(StatecacheError, match=r"no room for even one chunk of 2 tokens.*--device"):
        list(engine.encode([[5, 6], [7]], random_state(TINY), "int8"))
    with pytest.raises(StatecacheError, match="no room for the text"):
        engine.stream(random_state(TINY)).feed([5])
