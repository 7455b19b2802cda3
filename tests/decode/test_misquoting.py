import pytest

from statecache.decode.misquoting import contradicts, loses_negation, whole_command


@pytest.mark.parametrize(
    ("question", "lead_in", "sentence", "expected"),
    [
        ("What may I bring?", "", "You may not bring knives, bottles or <dogs>.", True),
        ("What may I bring?", "", "<Dogs> aren't allowed.", True),
        ("What may I bring?", "Never bring:", "- <dogs>", True),
        ("What may I not bring?", "", "You may bring <dogs>.", True),
        ("What may I not bring?", "Never bring:", "- <dogs>", False),
        ("Which port?", "", "If none is given, it is <80> (not 443).", False),
        ("Which port?", "", "If the port is not <80>, it fails.", True),
        ("Which port if I don't set one?", "", "It is <80>, but not on Windows.", False),
        ("Which port?", "", "| web | <80> | no |", False),
        ("How long?", "", "It takes <no more than 14 days>.", False),
    ],
)
def test_a_span_needs_the_negations_that_reach_it(question, lead_in, sentence, expected):
    text = f"Not this. {sentence} Nor this."
    bounds, span = (10, 10 + len(sentence)), (text.index("<"), text.index(">") + 1)
    assert loses_negation(question, lead_in, text, bounds, span) == expected


@pytest.mark.parametrize(
    ("question", "lead_in", "sentence", "doubted"),
    [
        ("Can I keep a dog?", "Tenants must not:", "1. Keep a dog.", {True}),
        ("Is a dog forbidden?", "Tenants must not:", "1. Keep a dog.", {False}),
        ("Are dogs prohibited?", "", "You may not keep a dog.", {False}),
        ("Are dogs prohibited?", "", "You may keep a dog.", {True}),
        ("Can I keep a dog?", "If you have no cat, you may:", "1. Keep a dog.", set()),
        ("Can I keep a dog?", "", "You may keep a dog, and need not ask.", set()),
    ],
)
def test_a_verdict_is_doubted_only_against_the_wording(question, lead_in, sentence, doubted):
    assert {it for it in (True, False) if contradicts(it, question, lead_in, sentence)} == doubted


@pytest.mark.parametrize(
    ("question", "text", "span", "expected"),
    [
        ("purge?", "Use `zed purge --dry-run` or `b`.", "`zed purge", "zed purge --dry-run"),
        ("Which command?", "Use ``sudo zed stop -f``.", "zed stop", "sudo zed stop -f"),
        ("Which flag?", "Use `zed stop --force`.", "--force", "--force"),
        ("Which command?", "Use `a` on Monday, and `b` later.", "Monday", "Monday"),
        ("stop?", "So:\n\n```\nls\n$ zed stop \\\n  -f\nls\n```", "zed", "zed stop \\\n  -f"),
        ("command to add", "So:\n\n    zed add --cron daily\n", "zed add", "zed add --cron daily"),
        ("Who?", "Owner:\n\n    Ann Lee looks after it.\n", "Ann Lee", "Ann Lee"),
        ("Which port?", "```\nport = 80\n```", "80", "80"),
    ],
)
def test_a_command_is_quoted_whole(question, text, span, expected):
    start = text.index(span)
    assert text[slice(*whole_command(question, text, (start, start + len(span))))] == expected
