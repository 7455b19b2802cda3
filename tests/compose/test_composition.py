from itertools import permutations

import numpy as np
import pytest
import torch
from support import TINY, edit_tensors, random_state, random_tokens, tiny, unpack, write_model

from statecache.codec.packing import pack
from statecache.compose import mixing
from statecache.compose.methods import picaso_r, picaso_s, state_weights
from statecache.compose.methods import products_after as caso
from statecache.compose.relevance import from_logits
from statecache.engine.nn.engine import TorchEngine
from statecache.model.folder import find_model
from statecache.model.state import State

LINEAR_METHODS = ["picaso-r", "picaso-s", "caso", "soup", "sum"]


def uniform(count):
    return np.full(count, 1 / count, np.float32)


def mean_over_orders(a, orders):
    weights = np.zeros_like(a)
    for order in orders:
        for place, chunk in enumerate(order):
            weights[chunk] += a[list(order[place + 1 :])].prod(0) / len(orders)
    return weights


def compose(*arguments, **options):
    return mixing.add_up(mixing.compose(*arguments, **options)).recurrent


def packed_states(count):
    states = [random_state(TINY, seed) for seed in range(count)]
    return [state.recurrent for state in states], [pack(state, "fp32") for state in states]


def test_the_worked_example():
    a = np.array([0.9, 0.5, 0.1])
    np.testing.assert_allclose(caso(a), [0.05, 0.1, 1])
    np.testing.assert_allclose(picaso_r(a), [0.516667, 0.396667, 0.783333], atol=1e-6)
    np.testing.assert_allclose(picaso_s(a), [0.45, 0.53, 0.716667], atol=1e-6)


@pytest.mark.parametrize("n", range(1, 7))
def test_weights_equal_the_mean_over_orders_with_decays_of_zero_and_one(n):
    rng = np.random.default_rng(n)
    a = np.where(rng.random((n, 40)) < 0.3, rng.integers(2, size=(n, 40)), rng.random((n, 40)))
    rotations = [tuple(np.roll(range(n), turn)) for turn in range(n)]
    for function, orders in (
        (caso, [tuple(range(n))]),
        (picaso_r, rotations),
        (picaso_s, list(permutations(range(n)))),
    ):
        np.testing.assert_allclose(function(a), mean_over_orders(a, orders), atol=1e-12)


@pytest.mark.parametrize("function", [caso, picaso_r, picaso_s])
def test_weights_telescope_for_many_chunks_in_float32(function):
    a = np.random.default_rng(0).random((256, 8), np.float32) ** np.logspace(-4, 2, 8, dtype="f")
    np.testing.assert_allclose((function(a) * (1 - a)).sum(0), 1 - a.prod(0), atol=1e-4)


@pytest.mark.parametrize("method", LINEAR_METHODS)
def test_torch_gives_the_same_weights_and_finite_gradients(method):
    log_decay = np.array([0, -1e9, -0.3, -2, -1e9, -0.1], np.float32).reshape(3, 1, 2)
    relevance = np.array([0.2, 0.3, 0.5], np.float32)
    leaf = torch.tensor(log_decay, requires_grad=True)
    weights = state_weights(method, leaf, torch.tensor(relevance))
    np.testing.assert_allclose(
        weights.detach(), state_weights(method, log_decay, relevance), atol=1e-6
    )
    if method not in ("soup", "sum"):
        assert torch.autograd.grad(weights.sum(), leaf)[0].isfinite().all()


@pytest.mark.parametrize("method", [*LINEAR_METHODS, "max"])
def test_one_chunk_is_its_own_state(method):
    [state], packed = packed_states(1)
    composed = compose(method, packed, uniform(1), prefix=random_state(TINY, 9))
    np.testing.assert_allclose(composed.ssm, state.ssm, atol=1e-6)
    np.testing.assert_allclose(composed.conv, state.conv, atol=1e-6)


@pytest.mark.parametrize("method", LINEAR_METHODS)
def test_one_hot_relevance_gives_that_chunks_state(method):
    states, packed = packed_states(3)
    composed = compose(method, packed, np.array([0, 1, 0], np.float32), random_state(TINY, 9))
    np.testing.assert_allclose(composed.ssm, states[1].ssm, atol=1e-5)


def test_soup_sum_and_max_are_what_they_say():
    (states, packed), prefix = packed_states(3), random_state(TINY, 9)
    ssm, conv = (np.stack([getattr(s, part) for s in states]) for part in ("ssm", "conv"))
    relevance = np.array([0.1, 0.2, 0.7], np.float32)
    soup = compose("soup", packed, relevance, prefix)
    np.testing.assert_allclose(soup.ssm, np.tensordot(relevance, ssm, 1), atol=1e-5)
    np.testing.assert_allclose(soup.conv, np.tensordot(relevance, conv, 1), atol=1e-5)
    summed = compose("sum", packed, uniform(3), prefix).ssm
    np.testing.assert_allclose(summed, ssm.sum(0) - 2 * prefix.recurrent.ssm, atol=1e-5)
    np.testing.assert_array_equal(compose("max", packed, uniform(3), prefix).ssm, ssm.max(0))


def test_in_one_layer_without_a_convolution_composing_equals_reading(tmp_path):
    config = tiny(layers=1)
    edit_tensors(
        write_model(tmp_path, config),
        lambda tensors: tensors["backbone.layers.0.mixer.conv1d.weight"][:, :, :-1].fill(0),
    )
    engine = TorchEngine(find_model(str(tmp_path)).weights, "cpu", "fp32", 1)
    prefix, chunks = random_state(config), [random_tokens(n, seed=n) for n in (7, 12, 30)]
    packed = [pack(state, "fp32") for state in engine.read(chunks, [prefix] * 3)]
    rotations = [[t for chunk in chunks[k:] + chunks[:k] for t in chunk] for k in range(3)]
    read = [state.recurrent for state in engine.read(rotations, [prefix] * 3)]

    in_order = compose("caso", packed, uniform(3), prefix)
    np.testing.assert_allclose(in_order.ssm, read[0].ssm, atol=1e-5)
    np.testing.assert_allclose(in_order.conv, read[0].conv, atol=1e-5)
    rotated = compose("picaso-r", packed, uniform(3), prefix)
    np.testing.assert_allclose(rotated.ssm, np.mean([s.ssm for s in read], 0), atol=1e-5)


def test_relevance_is_a_softmax_that_never_reaches_zero():
    np.testing.assert_allclose(from_logits(np.array([np.log(3), 0])), [0.75, 0.25])
    assert from_logits(np.array([1e6, 0], np.float32)).min() > 0


@pytest.mark.parametrize("codec", ["fp32", "int8"])
def test_equalised_states_keep_their_direction_and_take_the_mean_norm(codec):
    states, _ = packed_states(3)
    packed = [pack(State(s._replace(ssm=n * s.ssm)), codec) for n, s in enumerate(states)]
    before, after = (
        np.stack([unpack(p).recurrent.ssm for p in ps])
        for ps in (packed, mixing.normalise_states(packed))
    )
    norms = np.sqrt((before**2).sum((-2, -1), keepdims=True))
    np.testing.assert_allclose(after[1:], before[1:] / norms[1:] * norms.mean(0), atol=1e-5)
    assert not after[0].any()
