import textwrap
from random import Random

import pytest

from statecache.corpus.chunker import cut, sentence_spans
from statecache.corpus.outline import outline
from statecache.settings import Settings

LIMIT = 64


def count(text):
    return -(-len(text) // 4)


def chunks(text, limit=LIMIT, count=count, **options):
    return [text[start:end] for start, end, *_ in cut(text, limit, count, **options)]


def sentence(rng):
    words = (
        "".join(rng.choices("aeioubcdlmnrst", k=rng.randint(3, 8)))
        for _ in range(rng.randint(4, 14))
    )
    return " ".join(words).capitalize() + "."


def paragraphs(rng, many, most_sentences):
    return [[sentence(rng) for _ in range(rng.randint(1, most_sentences))] for _ in range(many)]


@pytest.mark.parametrize("markup", ["markdown", "plain", "code"])
@pytest.mark.parametrize("seed", range(20))
def test_any_text_is_covered_by_chunks_within_the_limit(seed, markup):
    rng = Random(seed)
    pieces = ["word", " ", " ", "\n", "\n\n", ". ", "# ", "- ", "漢字。", "x" * 300, ",", "\t"]
    text = "".join(rng.choices(pieces, k=rng.randint(0, 1500)))
    found = chunks(text, markup=markup)
    assert all(chunk == chunk.strip() != "" and count(chunk) <= LIMIT for chunk in found)
    assert "".join("".join(found).split()) == "".join(text.split())


def test_hard_wrapped_prose_is_cut_where_unwrapped_prose_is():
    lines = [" ".join(paragraph) for paragraph in paragraphs(Random(0), 40, 15)]
    plain = chunks("\n\n".join(lines))
    wrapped = chunks("\n\n".join(textwrap.fill(line, 60) for line in lines))
    assert all(chunk.endswith(".") for chunk in plain)
    assert [chunk.split() for chunk in wrapped] == [chunk.split() for chunk in plain]


def chunks_changed_by_edits(rng, joint, most_sentences, edits):
    def chunk_set(document):
        return set(chunks(joint.join(map(" ".join, document)), Settings().chunk_tokens))

    document = paragraphs(rng, 800 // (1 + most_sentences), most_sentences)
    before = chunk_set(document)
    assert len(before) >= 25
    for _ in range(edits):
        edited = [list(paragraph) for paragraph in document]
        paragraph = rng.choice(edited)
        paragraph[rng.randrange(len(paragraph))] = sentence(rng)
        yield len(chunk_set(edited) - before)


@pytest.mark.parametrize("files", [10, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("joint", "most_sentences"),
    [("\n\n", 2), ("\n\n", 12), ("\n- ", 1), (" ", 1)],
    ids=["short paragraphs", "long paragraphs", "a list", "one paragraph"],
)
def test_99_in_100_edits_of_a_sentence_change_at_most_three_chunks(joint, most_sentences, files):
    # Edits of one file meet the same few weak cuts, so the sample is spread over many.
    changed = [
        number
        for seed in range(files)
        for number in chunks_changed_by_edits(Random(seed), joint, most_sentences, edits=20)
    ]
    assert min(changed) >= 1
    assert 100 * sum(number <= 3 for number in changed) >= 99 * len(changed)


def test_a_heading_stays_with_its_text():
    rng = Random(2)
    sections = (f"## Part {n}\n\n" + " ".join(p) for n, p in enumerate(paragraphs(rng, 30, 9)))
    assert all(chunk.endswith(".") for chunk in chunks("\n\n".join(sections)))


def test_a_sentence_above_a_divider_is_no_heading():
    text = f"Ferries etc.\n------------\n\nThey leave at dawn.\n{'-' * 72}\n\nFares\n{'-' * 72}"
    assert [it.title for it in outline(text, "plain").headings] == ["Ferries etc.", "Fares"]


def test_code_is_cut_between_definitions():
    body = "    first = 1\n\n    second = first + 1. \n    return second\n"
    code = "\n".join(f"def function_{n}():\n{body}" for n in range(30))
    assert all(chunk.startswith("def ") for chunk in chunks(code, markup="code"))


@pytest.mark.parametrize("unit", ["a", "ab ", ". ", "\n\n\nx"])
def test_repetitive_text_is_tokenised_a_few_times_over_at_most(unit):
    text, seen = unit * (600_000 // len(unit)), []
    found = chunks(text, 256, lambda piece: seen.append(len(piece)) or count(piece))
    assert max(map(count, found)) <= 256
    assert sum(seen) < 4 * len(text)


def test_abbreviations_and_initials_end_no_sentence():
    text = 'Dr. J. R. Hill came, e.g. by boat.\nShe said "Go." 好。It cost 3.50 in\nall.'
    sentences = [text[start:end] for start, end in sentence_spans(text)]
    assert sentences == [
        "Dr. J. R. Hill came, e.g. by boat.",
        'She said "Go."',
        "好。",
        "It cost 3.50 in\nall.",
    ]
