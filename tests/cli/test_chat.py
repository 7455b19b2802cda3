"""`chat`, and `history` wherever a question can be asked. The tiny models quote at random."""

import json
import os
import pty
import select
import signal
import stat
from contextlib import contextmanager

import pytest
from support import Cli, contents, json_lines, write_tiny_reader

import statecache
from statecache.answer import MAX_HISTORY_TURNS, SMALL_TALK

NOTES = {
    "ferry.txt": "The ferry leaves the pier at dawn. A ticket costs four pounds.",
    "museum.txt": "The museum opens at noon. A ticket costs nine pounds.",
    "boiler.txt": "The boiler is serviced every October by the keeper.",
    **{f"{name}.txt": f"Nothing but {name} here." for name in ("gulls", "kelp", "sand", "rope")},
}
FERRY, MUSEUM = "When does the ferry leave?", "When does the museum open?"
FOLLOW_UP, UNRELATED = "and a ticket?", "Which keeper services the boiler in October?"
SAID, RECALL = "My server is called Orion.", "What did I say the server's name was?"


@pytest.fixture(scope="module")
def stocked(tmp_path_factory, tiny_model, forker):
    cli = Cli(tmp_path_factory.mktemp("chat"), tiny_model, forker=forker)
    cli.encode(NOTES)
    return cli


@pytest.fixture
def user(stocked, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    return stocked


@pytest.fixture(scope="module")
def cache(stocked):
    with statecache.open_store(stocked.store, threads=1, max_tokens=4) as opened:
        yield opened


def turns(*questions):
    return [{"question": question, "answer": ""} for question in questions]


def paths(answer):
    return [source.path for source in answer.sources]


def recalled(answer):
    return [(source.line, source.text) for source in answer.sources if not source.root]


def chat(cli, *lines, options=(), **expected):
    printed = cli("chat", "--json", *options, stdin="\n".join(lines), **expected).stdout
    return [json.loads(line) for line in printed.splitlines()]


def firsts(answers):
    return [answer["sources"][0]["path"] for answer in answers]


@pytest.mark.parametrize(("first", "path"), [(FERRY, "ferry.txt"), (MUSEUM, "museum.txt")])
@pytest.mark.parametrize("between", [(), ("why?", "thanks", "and then?")])
def test_a_follow_up_is_searched_with_its_subject(cache, first, between, path):
    history = turns(UNRELATED, first, *between)
    assert paths(cache.query(FOLLOW_UP, history=history))[0] == path


@pytest.mark.parametrize("question", [UNRELATED, "Any kelp?", "basalt"])
def test_a_change_of_subject_is_answered_exactly_as_if_alone(cache, question):
    after, alone = cache.query(question, history=[cache.query(FERRY, k=1)]), cache.query(question)
    after.timing_ms = alone.timing_ms
    assert after == alone


def test_small_talk_is_not_searched_for_and_keeps_the_subject(user):
    chatter, options = ["Hello!", "ok, thanks", "Thank you very much."], ("--min-confidence", "1")
    assert user("chat", *options, stdin="\n".join(chatter)).stdout == f"{SMALL_TALK}\n\n" * 3
    lines = "Hi, when does the museum open? Thanks!", *chatter, FOLLOW_UP, "tell me more"
    first, *others, ticket, more = chat(user, *lines, options=options)
    assert firsts([first, ticket, more]) == ["museum.txt"] * 3
    assert [(it["reason"], it["sources"]) for it in others] == [(SMALL_TALK, [])] * 3


def test_what_the_user_says_of_themselves_is_noted_though_the_model_would_answer(user):
    lines, eager = ["My ferry leaves at dawn.", "Name the ferry."], ("--min-confidence", "1e-30")
    assert not any(answer["declined"] for answer in chat(user, *lines, options=eager))
    printed = user("chat", *eager, stdin="\n".join(lines)).stdout
    assert printed.startswith("Noted. /sources")
    assert (printed.count("Noted."), printed.count("  From ")) == (1, 1)


def test_a_reader_takes_the_earlier_turn_before_a_follow_up_alone(cli, tiny_llama):
    cli.model = write_tiny_reader(cli.folder / "reader", tiny_llama)
    cli.encode(NOTES)
    with statecache.open_store(cli.store, threads=1) as cache:
        history = turns(SAID, FERRY)
        answers = [
            cache.query(question, history=earlier, trace=True)
            for question in (FOLLOW_UP, UNRELATED, FERRY)
            for earlier in (history, ())
        ]
        memory = cache.query(RECALL, history=history)
    after, alone, changed, unrelated, _, first = (it.trace.prompt_tokens for it in answers)
    assert (after[: len(first)], after[-len(alone) :], changed) == (first, alone, unrelated)
    assert answers[0].tokens.read == len(after)
    assert recalled(memory) == [(1, SAID)]


def test_a_statement_is_recalled_after_a_thousand_turns_at_no_more_cost(cache):
    later = [f"Crate {n} is blue." if n % 2 else f"Is server {n} up?" for n in range(1000)]
    soon, late = (cache.query(RECALL, history=turns(SAID, *it)) for it in (later[:4], later))
    assert recalled(late) == [(1, SAID)]
    assert late.answer in SAID
    assert (late.sources, late.tokens) == (soon.sources, soon.tokens)  # a miss counts as a hit does


def test_a_correction_replaces_what_was_said(cache):
    history = turns(SAID, "My server is slow.", "Actually, my server is now called Vega.")
    assert [turn for turn, _ in recalled(cache.query(RECALL, history=history))] == [3]


def test_questions_and_answers_are_no_evidence_and_documents_are_not_crowded_out(cache):
    asked = ["Is my server called Orion?", "server name orion", "tell me my server's name."]
    history = [{"question": it, "answer": SAID} for it in asked]
    assert recalled(cache.query(RECALL, history=history)) == []

    trouble = turns("The boiler is cold. Why?", "My boiler leaks.")
    for question in ("Why is the boiler cold?", "How do I fix my boiler if it leaks?", UNRELATED):
        assert recalled(cache.query(question, history=trouble)) == []
    answer = cache.query("What did I say about the boiler?", history=trouble, k=1)
    assert paths(answer) == ["conversation", "conversation", "boiler.txt"]


@pytest.mark.parametrize(
    ("history", "phrase"),
    [
        ("earlier", "malformed"),
        ([{"answer": "a"}], "malformed"),
        (turns("\ud800"), "Unicode"),
        (turns("a") * (MAX_HISTORY_TURNS + 1), "leave out the oldest"),
        (turns("a" * 2**21), "leave out the oldest"),
    ],
    ids=["text", "no question", "surrogate", "turns", "characters"],
)
def test_a_bad_history_is_refused(cache, history, phrase):
    with pytest.raises(statecache.StatecacheError, match=phrase):
        cache.query(FERRY, history=history)


def test_a_list_of_questions_is_refused(cache):
    with pytest.raises(statecache.StatecacheError, match="one string"):
        cache.query([FERRY, MUSEUM])


def test_each_row_of_a_batch_has_its_own_history(stocked):
    rows = [{"question": FOLLOW_UP, "history": it} for it in (turns(FERRY), turns(MUSEUM), 7)]
    printed = stocked("query", "--batch", "-", stdin=json_lines(*rows), exit=3).stdout
    *good, bad = map(json.loads, printed.splitlines())
    assert (firsts(good), bad["error"]["code"]) == (["ferry.txt", "museum.txt"], "bad_input")


def test_eval_asks_with_the_history_the_first_question_or_alone(stocked, tmp_path):
    rows = [
        {"question": FOLLOW_UP, "answer": "four", "history": turns(FERRY)},
        {"question": FOLLOW_UP, "answer": "nine", "first": MUSEUM},
    ]
    (data := tmp_path / "own.jsonl").write_text(json_lines(*rows))
    table = stocked.json("eval", "own", "--data", data, "-k1", "--set", "history=true,false")
    assert [row["recall"] for row in table["rows"]] == [100, 50]


def test_a_line_is_a_turn_and_nothing_is_written(user, tmp_path):
    before = contents(user.store)
    lines = [FERRY, FOLLOW_UP, "", "x" * 9000, MUSEUM, FOLLOW_UP, SAID, RECALL, "/new", RECALL]
    ferry, its, bad, museum, ticket, _, known, unknown = chat(user, *lines, exit=3)
    assert firsts([ferry, its, museum, ticket]) == ["ferry.txt"] * 2 + ["museum.txt"] * 2
    assert "limit" in bad["error"]["message"]
    assert known["sources"][0]["text"] == SAID
    assert "Orion" not in json.dumps(unknown)
    assert (contents(user.store), [*tmp_path.iterdir()]) == (before, [])


def test_a_question_as_an_argument_is_sent_to_query(user):
    assert "statecache query" in user.fails("chat", FERRY, exit=2)


def test_a_remembered_conversation_is_private_survives_a_kill_and_can_be_removed(user, tmp_path):
    remember, before = ("--remember", "work"), contents(user.store)
    with user.start("chat", "--json", *remember) as process:
        print(SAID, file=process.stdin, flush=True)
        assert process.stdout.readline()
        assert "open in a chat" in user.fails("chat", "--forget", "work", exit=11)
        process.kill()
    [file] = contents(tmp_path)
    assert [stat.S_IMODE(it.stat().st_mode) for it in (file.parent, file)] == [0o700, 0o600]
    with file.open("a") as torn:
        torn.write('{"question": "half a tu')

    [answer, _] = chat(user, RECALL, "/new", "This is not kept.", options=remember)
    assert (answer["sources"][0]["text"], contents(user.store)) == (SAID, before)
    file.write_bytes(file.read_bytes().rstrip())  # as an editor may leave it
    chat(user, RECALL, options=remember)
    [listed] = user.json("chat", "--list")["conversations"]
    assert (listed["name"], listed["turns"]) == ("work", 3)
    user("chat", "--forget", "work")
    assert contents(tmp_path) == {}
    assert "no conversation" in user.fails("chat", "--forget", "work", exit=1)
    assert "cannot be named" in user.fails("chat", "--remember", "../work", exit=2)


# So that the answer cannot end before Ctrl-C comes, however busy the machine is.
SLOW_PRINTING = """
import time
from statecache.cli.answers import AnswerPrinter
grow = AnswerPrinter.grow
AnswerPrinter.grow = lambda self, piece: (grow(self, piece), time.sleep(100))
"""


@contextmanager
def terminal(cli, *arguments, before=""):
    """Yields the process, and a function that types some keys and waits for a text."""
    ours, theirs = pty.openpty()
    owning = (
        "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); import statecache.__main__"
    )
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    unread = b""

    def press(keys, awaited):
        nonlocal unread
        os.write(ours, keys.encode())
        while awaited.encode() not in unread:
            assert select.select([ours], [], [], 120)[0], unread
            unread += os.read(ours, 4096)
        shown, _, unread = unread.partition(awaited.encode())
        return shown.decode()

    with cli.start(
        *arguments, python=("-c", before + owning), start_new_session=True, **streams
    ) as process:
        os.close(theirs)
        try:
            yield process, press
        finally:
            process.kill()
            os.close(ours)


def test_on_a_terminal_lines_are_edited_and_ctrl_c_stops_only_the_answer(user, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")
    prompt, done = "\x1b[?2004h", "\x1b[?2004l"  # bracketed paste is on while a line is edited
    with terminal(user, "chat", "-k", "1") as (process, press):
        press("", prompt)
        press("dropped\x03", prompt)
        assert "From ferry.txt" in press("hen does the ferry leave?\x01W\r", prompt)
        assert "tokens from cache" in press("/sources\r", prompt)
        assert "From ferry.txt" in press("\x1b[A\x1b[A\r", prompt)
        press("\x04", done)
        assert process.wait(60) == 0

    with terminal(user, "chat") as (process, press):
        press("", prompt)
        press("exit\r", done)
        assert process.wait(60) == 0

    (endless := user.folder / "endless.toml").write_text('stop = ""\nmax_tokens = 8192')
    free = "chat", "--decode", "free", "--config", endless
    with terminal(user, *free, before=SLOW_PRINTING) as (process, press):
        press("", prompt)
        press(f"{FERRY}\r", done)
        press("", "\x1b[1m")  # the answer has begun
        assert "Stopped." in press("\x03", prompt)
        assert "no sources" in press("/sources\r", prompt)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 130
