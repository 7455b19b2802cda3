"""How each shape of answer is printed. A stand-in server gives them, so no model has a say."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

COMMAND = (
    "stowage restore latest --only projects/report.txt --to ~/recovered --verbose \\\n  --force"
)
RULE = "Members may not use the lathe or the table saw while they are alone in the\nworkshop."
STEPS = "1. Install it, and attach the disk that holds the vault.\n2. Run `attach`.\n   Then wait."
BARE = "sudo apt install build-essential python3 python3-venv git\nsudo apt remove nano"
PASSAGE = f"""## Restoring

{RULE} Hand tools are fine.

```sh
{COMMAND}
```

{STEPS}

    if ready:
        go()
    stop()

{BARE}"""


@pytest.fixture
def ask(cli):
    """Prints an answer that quotes `quoted` from the first of ten sources, or else declines."""
    replies = {"/settings": {"max_tokens": 200}}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(replies[self.path]).encode())

    def printed(quoted, *options, verdict="", text=PASSAGE, heading="Manual > Restoring", files=10):
        source = {"id": "a", "root": "/docs", "line": 7, "page": None, "metadata": None}
        source |= {"heading": heading, "text": text, "score": 1, "weight": 0.1}
        source |= {"cached": True, "stale": False}
        start, end = text.index(quoted), text.index(quoted) + len(quoted)
        quote = {"start": start, "end": end, "sentence_start": start, "sentence_end": end}
        replies["/query"] = {
            "question": "How?",
            "answer": verdict + quoted,
            "declined": not quoted,
            "confidence": 0.9,
            "quote": {"source": 0, **quote} if quoted else None,
            "compose": "picaso-r",
            "backend": "native",
            "sources": [{**source, "path": f"{n % files}.md"} for n in range(10)],
            "tokens": {"reused": 1436, "read": 11, "generated": 9, "checked": 0},
            "timing_ms": {"startup": 0, "first_token": 5},
        }
        return cli("query", "How?", "--server", f"127.0.0.1:{server.server_port}", *options).stdout

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield printed
        server.shutdown()


@pytest.mark.parametrize("quoted", [COMMAND, f"```sh\n{COMMAND}\n```", STEPS, BARE])
def test_code_and_steps_keep_their_lines_and_are_printed_once(ask, quoted):
    assert ask(quoted, "-q") == f"{quoted}\n"
    shown = ask(quoted)
    assert shown.startswith(f"{quoted}\n\n  From 0.md:7  Manual > Restoring\n")
    assert shown.count(max(quoted.splitlines(), key=len)) == 1
    assert "[the answer above]" in shown


def test_an_indented_block_loses_only_its_margin(ask):
    assert ask("if ready:\n        go()\n    stop()", "-q") == "if ready:\n    go()\nstop()\n"


def test_a_no_comes_with_its_sentence_on_one_line(ask):
    shown = ask(RULE, verdict="No. ")
    assert shown.splitlines()[0] == "No. " + RULE.replace("\n", " ")
    assert (shown.count("lathe"), "Hand tools are fine." in shown) == (1, True)


def test_a_short_answer_stands_in_its_passage_whose_code_is_not_wrapped(ask):
    shown = ask("the\nworkshop")
    assert shown.startswith("the workshop\n")
    assert all(f"\n    {line}\n" in shown for line in COMMAND.splitlines())
    assert "## Restoring" not in shown
    assert "Other passages (3 of 9):" in shown
    assert (shown.count(".md:7"), "%" in shown) == (4, False)
    assert "1,436 tokens from cache" in shown


def test_a_place_is_listed_once(ask):
    assert "Other passages:\n    1.md:7  Manual > Restoring\n\n" in ask(RULE, files=2)


def test_an_answer_that_is_its_whole_passage_has_only_its_place(ask):
    shown = ask(RULE, text=f"## Restoring\n\n{RULE}")
    assert "From 0.md:7  Manual > Restoring\n\n  Other passages" in shown


def test_a_decline_shows_a_few_lines_of_the_closest_passages(ask):
    shown = ask("")
    assert shown.startswith("The documents do not seem to answer this.")
    assert shown.count("Manual > Restoring\n    Members may not") == 3
    assert len(shown.splitlines()) < 25


def test_a_heading_is_shown_as_text(ask):
    assert "A\\x1b[2J b\n" in ask("lathe", heading="A\x1b[2J\nb")
