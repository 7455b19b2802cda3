"""The kernels of the codec `auto`, in numpy and in C++, against their definitions."""

import numpy as np
import pytest

from statecache.kernels import plain

SHAPES = [(4, 64, 128), (2, 1, 1), (6, 19, 13), (2, 7, 75)]


def random_columns(width, seed=0):
    rng = np.random.default_rng(seed)
    bits = np.tile(np.arange(1, 9, dtype=np.int8), 20)
    spreads = np.exp(4 * np.random.default_rng(0).standard_normal(len(bits), np.float32))
    return rng.standard_normal((len(bits), width), np.float32) * spreads[:, None], bits, spreads


def restored(kernels, planes, steps, bits, spreads):
    return kernels.mix_planes(plain.step_sizes(steps, spreads)[None], bits, [planes])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_columns_there_and_back_are_a_projection(under_test, shape, threads):
    rng, (count, rows, size) = np.random.default_rng(0), shape
    matrices = rng.standard_normal(shape, np.float32)
    bases = np.linalg.qr(rng.standard_normal((2, size, size), np.float32)).Q
    ranks = np.array([size, 0, *rng.integers(0, size + 1, count - 2)])
    kept = [bases[at * 2 // count, :rank] for at, rank in enumerate(ranks)]

    columns = under_test.to_columns(matrices, bases, ranks, threads)
    expected = np.concatenate([b @ m.T for b, m in zip(kept, matrices, strict=True)])
    np.testing.assert_allclose(columns[:, :rows], expected, atol=1e-5)
    assert not columns[:, rows:].any()

    total = np.ones(shape, np.float32)
    under_test.add_columns(total, bases, ranks, columns, threads)
    projected = [m @ b.T @ b for b, m in zip(kept, matrices, strict=True)]
    np.testing.assert_allclose(total - 1, projected, atol=1e-5)


@pytest.mark.parametrize("width", [16, 64, 80])
def test_each_further_bit_takes_about_half_the_error(under_test, width):
    columns, bits, spreads = random_columns(width)
    planes, steps = under_test.to_planes(columns, bits, spreads, 3)
    assert planes.shape == (bits.sum(), width // 8)
    errors = (restored(under_test, planes, steps, bits, spreads) - columns) / spreads[:, None]
    by_depth = np.sqrt(np.square(errors).reshape(-1, 8, width).mean((0, 2)))
    assert (by_depth < 2 / 2 ** np.arange(1, 9)).all()  # as of a range of ±3.5 spreads

    twin_planes, twin_steps = plain.to_planes(columns, bits, spreads)
    assert (planes == twin_planes).mean() > 0.99  # rounding may tip a near tie
    assert (steps == twin_steps).mean() > 0.98


@pytest.mark.parametrize("size", [0, 1e-3, 1e3])
def test_a_column_far_from_its_usual_spread_is_not_clipped(under_test, size):
    columns, bits, spreads = random_columns(16)
    columns, bits = columns * np.float32(size), np.full_like(bits, 6)
    back = restored(under_test, *under_test.to_planes(columns, bits, spreads), bits, spreads)
    assert (np.abs(back - columns) <= (0.2 * size + 1e-4) * spreads[:, None]).all()


@pytest.mark.parametrize("states", [1, 7])
def test_mixing_planes_is_the_weighted_sum_of_their_levels(under_test, states):
    _, bits, _ = random_columns(32)
    rng = np.random.default_rng(0)
    levels = rng.integers(0, 2 ** bits[:, None].astype(int), (states, len(bits), 32))
    planes = [
        np.packbits(
            [row >> bit & 1 for row, depth in zip(own, bits, strict=True) for bit in range(depth)],
            axis=1,
            bitorder="little",
        )
        for own in levels
    ]
    factors = rng.standard_normal((states, len(bits)), np.float32)
    expected = (factors[..., None] * (levels - (2.0 ** bits[:, None] - 1) / 2)).sum(0)
    np.testing.assert_allclose(under_test.mix_planes(factors, bits, planes, 3), expected, atol=1e-3)


def test_planes_of_the_wrong_shape_raise(under_test):
    columns, bits, spreads = random_columns(16)
    planes, _ = under_test.to_planes(columns, bits, spreads)
    for given in ([planes[1:]], [planes, planes], []):
        with pytest.raises(ValueError, match=r"shape|state"):
            under_test.mix_planes(spreads[None], bits, given)
