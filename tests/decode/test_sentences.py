from random import Random

import pytest

from statecache.decode.sentences import Sentences, goes_on, lists_in, split

FENCED = "```sh\n# It is a comment. Not a heading.\nmake all\n```"


@pytest.mark.parametrize(
    "pieces",
    [
        ["The ferry leaves\nat dawn.", "It is back by dusk."],
        [f"Build it like this:\n\n{FENCED}", "That takes a while."],
        [f"Then build it all.\n\n{FENCED}", FENCED],
        ["You need these things:", "- a long rope", "- a dry lamp"],
        ["It is not allowed (incl. for admins) to delete logs.", "Nor to read them."],
        ["Is it safe to delete?\n\nNo.", "Is it free of charge? Yes.", "It always was so."],
        ["Run this::\n\n    print('Hi. There')\n\n    make all", "It takes a while."],
        ["Write it so:\n\n````\n```\nOne. Two.\n```\n````", "That is all of it."],
        ["You may not" + ",\nnor may any of your guests" * 20 + ",\nbring dogs."],
        ["--verbose\n\nPrints more than usual."],
    ],
)
def test_a_sentence_stays_with_what_it_leads_up_to(pieces):
    text = "# A heading\n\n" + "\n\n".join(pieces)
    assert [text[start:end] for start, end in split(text)] == pieces


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "It is so. Do not:\n- run as root\n- share it. Not even once.\n\nThat is all.",
            (1, 4, True),
        ),
        ("It is so.\n\n| name | on |\n|---|---|\n| cache | yes |\n| fsync | no |", (1, 3, True)),
        ("It is so. It will be so.\n\n1. Stop it now.\n\n2. Start it again.", (2, 3, False)),
    ],
)
def test_an_item_knows_its_list_and_what_leads_in_to_it(text, expected):
    spans = split(text)
    sentences = Sentences(spans, lists_in(text, spans), [], None, None)
    assert sentences.lists == [expected]
    assert sentences.list_around(0) is None
    assert sentences.list_around(2) == expected


@pytest.mark.parametrize("lead_in", ["Do not:", "**Do not:**", "The following are forbidden."])
@pytest.mark.parametrize("marks", ["- - -", "9. 10. 11.", "(a) (b) (c)", "i. ii. iii.", "#. #. #."])
@pytest.mark.parametrize(("gap", "end"), [("\n", "."), ("\n", ";"), ("\n\n", "")])
def test_items_are_split_alike_however_they_are_marked(lead_in, marks, gap, end):
    deeds = ["keep a dog in the flat", "Paint", "Sublet the spare room"]
    items = [f"{mark} {deed}{end}" for mark, deed in zip(marks.split(), deeds, strict=True)]
    spans = split(text := f"{lead_in}\n\n{gap.join(items)}")
    assert [text[start:stop] for start, stop in spans] == [lead_in, *items]
    assert lists_in(text, spans) == [(0, 3, True)]


def test_spans_are_in_order_apart_and_never_none():
    rng, parts = Random(0), ["# Top", "```", "Word.", "- it", "a b c d:", "===", "\n", "\n\n", " "]
    for _ in range(300):
        text = "x" + "".join(rng.choices(parts, k=rng.randrange(12)))
        ends = [end for span in split(text) for end in span]
        assert ends
        assert ends == sorted(ends)
        assert all(text[start:end].strip() for start, end in split(text))


@pytest.mark.parametrize(
    ("quoted", "following", "expected"),
    [
        ("Do so:\n\n1. Stop it.", "2. Start it.", True),
        ("1. Stop it.", "That takes a while.\n\n2. Start it.", True),
        ("Bring:\n- a rope", "- a lamp", True),
        ("Run:\n\n```sh\nmake", "make install\n```", True),
        ("make install\n```", "That is all.", False),
        ("1. Stop it.\n2. Start it.", "To remove it:\n\n1. Stop it.", False),
        ("It is so.", "- a lamp", False),
    ],
)
def test_a_list_or_a_script_goes_on_until_it_is_closed(quoted, following, expected):
    assert goes_on(quoted, following) == expected
