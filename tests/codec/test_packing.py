import numpy as np
import pytest
from support import CODECS, TINY, random_recurrent, random_state, unpack

from statecache.codec.packing import pack, unpack_part, weighted_sum
from statecache.errors import ModelError
from statecache.model.state import State

ERROR_BY_CODEC = {"fp32": 0, "fp16": 2**-11, "int8": 0.5 / 127}


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("size", [1e-12, 1, 1e9], ids=["tiny", "usual", "past fp16's range"])
def test_a_state_comes_back_within_the_codecs_rounding(codec, size):
    state = random_recurrent(TINY)
    state = state._replace(ssm=state.ssm * np.float32(size), conv=state.conv * np.float32(size))
    state.ssm[0, 0] = 0
    restored = unpack(pack(State(state), codec)).recurrent
    peaks = np.abs(state.ssm).max(axis=-2, keepdims=True)
    assert (np.abs(restored.ssm - state.ssm) <= 1.01 * ERROR_BY_CODEC[codec] * peaks).all()
    np.testing.assert_allclose(restored.conv, state.conv, rtol=1e-3, atol=size * 1e-7)
    np.testing.assert_array_equal(restored.log_decay, state.log_decay)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("part", ["ssm", "conv", "log_decay"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_state_that_is_not_finite_is_refused(codec, part, value):
    state = random_recurrent(TINY)
    getattr(state, part).flat[3] = value
    with pytest.raises(ModelError, match="not finite"):
        pack(State(state), codec)


@pytest.mark.parametrize("codec", CODECS)
def test_summing_packed_states_equals_unpacking_them_first(codec):
    packed = [pack(random_state(TINY, seed), codec) for seed in range(3)]
    weights = np.random.default_rng(0).random((3, TINY.layers, TINY.mamba2.heads), np.float32)
    expected = np.einsum("klh,klhpn->lhpn", weights, [unpack(it).recurrent.ssm for it in packed])
    np.testing.assert_allclose(weighted_sum("ssm", weights, packed), expected, atol=1e-5)


def test_every_half_is_unpacked_as_numpy_converts_it():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    with np.errstate(invalid="ignore"):
        np.testing.assert_equal(unpack_part({"conv": halves}, "conv"), halves.astype(np.float32))
