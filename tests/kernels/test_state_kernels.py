"""Quantising and mixing: the numpy twins against their definitions, and the C++ against them."""

import subprocess
import sys

import numpy as np
import pytest

from statecache.kernels import plain

SHAPES = [(2, 3, 64, 128), (1, 1, 1, 1), (3, 2, 5, 13), (2, 2, 7, 75)]


def random_values(shape, seed=0):
    rng = np.random.default_rng(seed)
    column_sizes = np.exp(8 * rng.standard_normal(shape[-1], np.float32))
    return rng.standard_normal(shape, np.float32) * column_sizes


def random_mixture(shape, states):
    weights = np.random.default_rng(0).standard_normal((states, *shape[:2]), np.float32)
    quantized = [plain.quantize(random_values(shape, seed)) for seed in range(states)]
    return weights, *map(list, zip(*quantized, strict=True))


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [*SHAPES, (9, 17), (2, 0, 4), (2, 4, 0), (0, 4, 4)], ids=str)
def test_quantize_rounds_to_the_nearest_step(under_test, shape, threads):
    values = random_values(shape)
    ints, scales = under_test.quantize(values, threads)
    assert (ints.dtype, scales.dtype) == (np.int8, np.float32)
    np.testing.assert_equal(scales, np.abs(values).max(-2, keepdims=True, initial=0) / 127)
    assert (np.abs(ints * scales - values) <= 0.5001 * scales).all()
    np.testing.assert_equal(ints, plain.quantize(values)[0])


@pytest.mark.parametrize("row", [0, 2, 4])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_shows_in_its_scale(under_test, bad, row):
    values = random_values((5, 11))
    values[row, [1, 10]] = bad
    ints, scales = under_test.quantize(values)
    assert np.flatnonzero(~np.isfinite(scales)).tolist() == [1, 10]
    assert not ints[:, [1, 10]].any()


def test_quantize_takes_columns_of_any_size(under_test):
    sizes = np.array([0, 1e-42, 1e-37, 1e-30, 3e38], np.float32)
    ints, scales = under_test.quantize(np.stack([sizes, -sizes]))
    assert ints.tolist() == [[0, 0, 0, 127, 127], [0, 0, 0, -127, -127]]
    assert np.isfinite(scales).all()


@pytest.mark.parametrize("states", [1, 2, 6, 7, 20])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_mix_is_the_weighted_sum(under_test, shape, states):
    weights, values, scales = random_mixture(shape, states)
    terms = weights[..., None, None].astype(np.float64) * scales * values
    total = under_test.mix(weights, values, scales, 3)
    assert (total.dtype, total.shape) == (np.float32, shape)
    assert (np.abs(total - terms.sum(0)) <= 1e-6 * np.abs(terms).sum(0)).all()
    np.testing.assert_equal(under_test.mix(weights, values, scales, 1), total)


def test_mix_skips_heads_of_weight_zero(under_test):
    weights, values, scales = random_mixture((1, 3, 5, 13), 7)
    weights[:, 0, 0] = weights[0, 0, 1] = weights[6, 0, 2] = 0
    expected = under_test.mix(weights, values, scales)
    scales[0][0, :2] = scales[6][0, 2] = np.nan
    np.testing.assert_equal(under_test.mix(weights, values, scales), expected)
    assert not expected[0, 0].any()


@pytest.mark.parametrize("shape", [(1, 1), (3, 64), (5, 75)], ids=str)
def test_mix_halves_is_the_weighted_sum(under_test, shape):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((7, shape[0]), np.float32)
    values = rng.standard_normal((7, *shape)).astype(np.float16)
    total = under_test.mix_halves(weights, [*map(misaligned, values)], 3)
    np.testing.assert_allclose(total, (weights[..., None] * values).sum(0), atol=1e-5, strict=True)


def test_every_finite_half_is_widened_exactly(under_test):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[None, np.isfinite(halves)]
    np.testing.assert_equal(under_test.mix_halves(np.ones((1, 1), np.float32), [halves]), halves)


def test_mix_halves_refuses_wrong_shapes_and_dtypes(under_test):
    weights, halves = np.ones((2, 3), np.float32), np.ones((3, 4), np.float16)
    for values in [[halves], [halves, halves[:, :3]], [halves[0], halves[0]], []]:
        with pytest.raises(ValueError, match=r"shape|state|unpack"):
            under_test.mix_halves(weights, values)
    with pytest.raises(TypeError):
        under_test.mix_halves(weights, [halves, halves.astype(np.int16)])


@pytest.mark.parametrize("awkward", [misaligned, np.asfortranarray])
def test_inputs_may_be_read_only_misaligned_or_strided(under_test, awkward):
    floats = random_values(SHAPES[2])
    np.testing.assert_equal(under_test.quantize(awkward(floats)), under_test.quantize(floats))
    weights, values, scales = random_mixture(SHAPES[2], 2)
    np.testing.assert_equal(
        under_test.mix(awkward(weights), [*map(awkward, values)], [*map(awkward, scales)]),
        under_test.mix(weights, values, scales),
    )


def test_wrong_shapes_and_dtypes_raise(under_test):
    weights, values, scales = random_mixture(SHAPES[2], 2)
    for arguments in [
        (weights[:1], values, scales),
        (weights, values, scales[:1]),
        (weights, [values[0], values[1][:, :, :4]], scales),
        (weights, values, [scales[0], scales[1][..., :1]]),
        (weights, [value[0] for value in values], scales),
        (weights[:0], [], []),
    ]:
        with pytest.raises(ValueError, match=r"shape|state|zip|unpack"):
            under_test.mix(*arguments)
    for arguments in [(weights.astype(np.float64), values, scales), (weights, scales, values)]:
        with pytest.raises(TypeError):
            under_test.mix(*arguments)
    with pytest.raises(TypeError):
        under_test.quantize(np.ones((2, 2), np.float64))
    with pytest.raises(ValueError, match=r"rows|axis"):
        under_test.quantize(np.ones(4, np.float32))


def test_the_twins_run_when_the_extension_is_absent():
    script = """
import sys
sys.modules["statecache.kernels.compiled"] = None
import numpy as np
from statecache import kernels
ints, scales = kernels.quantize(np.full((1, 1, 1, 1), 127, np.float32))
total = kernels.mix(np.ones((1, 1, 1), np.float32), [ints], [scales])
print(kernels.instruction_set(), total.item())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "None 127.0\n"
