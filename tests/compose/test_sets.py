import numpy as np
import pytest

from statecache.compose.sets import Scheme, arrange

# Text, a set, text, another set, text.
PROMPT = [[[10, 11, 12]], [[20, 21], [30, 31, 32]], [[40]], [[50], [60]], [[70]]]
ANSWERS = [[80, 81, 82], [90, 91]]


def seen_by(token, mask):
    arranged = arrange(PROMPT, ANSWERS, Scheme(mask))
    return set(arranged.tokens[arranged.visible[arranged.tokens == token][0]].tolist())


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("set", [0, 1, 2, 3, 4, 3, 4, 5, 8, 9, 9, 11, 12, 13, 12]),
        ("ordinary", [*range(14), 12]),
        ("none", [0] * 15),
    ],
)
def test_positions(kind, expected):
    assert arrange(PROMPT, ANSWERS, Scheme(positions=kind)).positions.tolist() == expected


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ("causal", {20, 21, 30, 31}),
        ("causal-set", {30, 31}),
        ("prefix", {20, 21, 30, 31, 32, 40, 50, 60, 70}),
        ("prefix-set", {30, 31, 32, 40, 50, 60, 70}),
    ],
)
def test_what_a_token_of_a_set_sees_and_that_answers_never_meet(mask, expected):
    assert seen_by(31, mask) == {10, 11, 12} | expected
    prompt = {token for elements in PROMPT for element in elements for token in element}
    assert seen_by(80, mask) == prompt | {80}
    assert seen_by(90, mask) == prompt | {90}


def test_each_token_of_an_answer_is_foretold_by_the_one_before():
    arranged = arrange(PROMPT, ANSWERS, Scheme())
    found = np.stack([arranged.answers, arranged.tokens[arranged.sources], arranged.targets], 1)
    assert found.tolist() == [[0, 70, 80], [0, 80, 81], [0, 81, 82], [1, 70, 90], [1, 90, 91]]
