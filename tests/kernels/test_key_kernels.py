"""The kernels for stored keys, in numpy and in C++, against their definitions."""

import numpy as np
import pytest
from support import log_softmax

from statecache.arrays import rotated
from statecache.kernels import plain

OWNERS = np.array([0, 1, 2, 2, 1, 4, 4, 1, 5, 6, 6, 5, *[8] * 9])  # 3, 7 and 9 have no token


def random_attention(queries=5, head_dim=8):
    """Queries, and a segment of keys of each type."""
    rng = np.random.default_rng(0)
    asking, keys = (rng.standard_normal((3, n, head_dim), np.float32) for n in (queries, 21))
    floats, halves, rest = np.split(keys, [1, 8], axis=1)
    scales = rng.uniform(0.5, 2, (3, 1, head_dim)).astype(np.float32)
    return asking, [(floats, scales), (halves.astype(np.float16), scales), plain.quantize(rest)]


@pytest.mark.parametrize("shape", [(3, 40, 64), (1, 1, 2), (5, 7, 22)], ids=str)
def test_rotating_in_place_gives_the_same_bits(under_test, shape):
    rng = np.random.default_rng(0)
    keys = rng.standard_normal(shape, np.float32)
    angles = 9 * rng.standard_normal((shape[1], shape[2] // 2), np.float32)
    expected = rotated(keys, angles)
    under_test.rotate(keys, angles, 3)
    np.testing.assert_array_equal(keys, expected)


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize(("queries", "head_dim"), [(1, 2), (16, 64), (37, 22)])
def test_attention_by_region_is_one_softmax_summed(under_test, queries, head_dim, size):
    asking, segments = random_attention(queries, head_dim)
    keys = np.concatenate([values.astype(float) * scales for values, scales in segments], axis=1)
    expected = np.exp(log_softmax(size * asking @ keys.mT)) @ np.eye(10)[OWNERS]
    found = under_test.attention_by_region(size * asking, segments, OWNERS, 10, 3)
    np.testing.assert_allclose(found, expected, atol=2e-4)


def test_a_query_that_is_not_finite_spoils_its_own_attention_alone(under_test):
    asking, segments = random_attention()
    asking[1, 2, 3] = np.nan
    found = under_test.attention_by_region(asking, segments, OWNERS, 10)
    assert np.argwhere(np.isnan(found).any(-1)).tolist() == [[1, 2]]


def test_owners_that_do_not_fit_raise(under_test):
    asking, segments = random_attention()
    for keys, owners in ((segments, OWNERS[1:]), (segments, OWNERS + 2), ([], OWNERS[:0])):
        with pytest.raises((ValueError, IndexError)):
            under_test.attention_by_region(asking, keys, owners, 10)
