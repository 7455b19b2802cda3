import math

import pytest

from statecache.decode.confidence import calibrated


@pytest.mark.parametrize("probability", [1e-30, 0.01, 0.5, 0.999])
def test_without_a_calibration_it_is_the_probability(probability):
    assert calibrated(math.log(probability), 1, 0) == pytest.approx(probability, 1e-9, 0)


def test_the_slope_and_the_bias_act_on_the_log_odds():
    assert calibrated(math.log(0.9), 0.5, math.log(2)) == pytest.approx(6 / 7)


def test_it_survives_the_extremes():
    assert [calibrated(logprob, 100, 0) for logprob in (-math.inf, -1e9, 0)] == [0, 0, 1]
