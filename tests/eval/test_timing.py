"""Timing a command."""

import sys

import pytest

from statecache.errors import StatecacheError
from statecache.eval.timing import run, spread

PYTHON = (sys.executable, "-c")


def test_a_commands_peak_memory_is_its_own_and_not_its_parents():
    ballast = b"x" * 100_000_000
    idle, busy = (run(*PYTHON, f"print(len(b'x' * {size}))") for size in (1, len(ballast)))
    assert idle.peak_bytes < len(ballast) < busy.peak_bytes
    assert idle.stdout == "1\n"


def test_a_command_that_fails_is_named_with_its_error():
    with pytest.raises(StatecacheError, match=r"-c 'exit\(str\(7\)\)'` failed: 7$"):
        run(*PYTHON, "exit(str(7))")


def test_a_spread_is_the_median_and_the_range():
    assert spread([3000, 1, 2, 4], 1) == "3.0 (1.0 to 3,000.0)"
