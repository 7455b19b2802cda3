from random import Random

import pytest

from statecache.pipeline.sentences import split

FENCED = "```sh\n# It is a comment. Not a heading.\nmake all\n```"


@pytest.mark.parametrize(
    "pieces",
    [
        ["The ferry leaves\nat dawn.", "It is back by dusk."],
        [f"Build it like this:\n\n{FENCED}", "That takes a while."],
        [f"Then build it all.\n\n{FENCED}", FENCED],
        ["You need these things:", "- a long rope", "- a dry lamp"],
        ["--verbose\n\nPrints more than usual."],
    ],
)
def test_a_sentence_stays_with_what_it_leads_up_to(pieces):
    text = "# A heading\n\n" + "\n\n".join(pieces)
    assert [text[start:end] for start, end in split(text)] == pieces


def test_spans_are_in_order_apart_and_never_none():
    rng, parts = Random(0), ["# Top", "```", "Word.", "- it", "a b c d:", "===", "\n", "\n\n", " "]
    for _ in range(300):
        text = "x" + "".join(rng.choices(parts, k=rng.randrange(12)))
        ends = [end for span in split(text) for end in span]
        assert ends
        assert ends == sorted(ends)
        assert all(text[start:end].strip() for start, end in split(text))
