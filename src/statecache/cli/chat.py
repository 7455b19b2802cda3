"""`chat`: a conversation with the store, on a terminal or with a turn for each line of stdin."""

import re
import signal
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from typing import Annotated, NoReturn

import typer

from statecache.answer import (
    MAX_HISTORY_CHARS,
    MAX_HISTORY_TURNS,
    RECENT_TURNS,
    Answer,
    Turn,
    check_question,
)
from statecache.cli.answers import AnswerPrinter
from statecache.cli.options import COMPOSITION, DECODING, ENGINE, RETRIEVAL, Call, command
from statecache.cli.terminal import print_error, print_json, print_table, say
from statecache.errors import Exit, InputError, StatecacheError, UsageError
from statecache.maintain.conversations import Transcript, forget, list_conversations
from statecache.progress import counted
from statecache.serve.protocol import NOTED

COMMANDS = (
    "/sources shows the last answer's passages, /new starts afresh, and /quit or Ctrl-D ends."
)


@command(
    *(*RETRIEVAL, *COMPOSITION, *DECODING, "temperature", "seed"),
    *("model", "embedder", *ENGINE, "store", "server"),
    everyday=("remember", "listing", "forgotten", "k", "path", "json", "quiet", "store"),
)
def chat(
    call: Call,
    remember: Annotated[
        str | None, typer.Option(metavar="NAME", help="Keep the conversation, or resume it.")
    ] = None,
    listing: Annotated[bool, typer.Option("--list", help="List the kept conversations.")] = False,
    forgotten: Annotated[
        str | None, typer.Option("--forget", metavar="NAME", help="Delete a kept conversation.")
    ] = None,
) -> None:
    """Ask questions and follow-ups, with the model kept loaded.

    Each line is a turn, and with --json gets a line of `query`'s JSON. /sources shows the last
    answer's passages, /new starts afresh, and Ctrl-C stops an answer. Nothing is written to disk
    without --remember.
    """
    if listing + (remember is not None) + (forgotten is not None) > 1:
        raise UsageError("give only one of --remember, --list and --forget")
    if listing:
        found = list_conversations()
        rows = [(it.name, counted(it.turns, "turn"), it.changed) for it in found]
        call.show({"conversations": found}, lambda _: print_table(rows))
    elif forgotten is not None:
        forget(forgotten)
        call.report({"forgotten": forgotten}, lambda _: say(f"forgot {forgotten}"))
    else:
        with ExitStack() as stack:
            conversation = _Chat(call)
            if remember is not None:
                conversation.resume(remember, stack.enter_context(closing(Transcript(remember))))
            conversation.run()


class _Chat:
    def __init__(self, call: Call) -> None:
        self._call, self._cache = call, call.connect(many=True)
        self._settings = self._cache.load(**call.options)
        self._history = _Window()
        self._transcript: Transcript | None = None
        self._last: Answer | None = None
        self._is_interactive, self._all_valid = sys.stdin.isatty(), True

    def resume(self, name: str, transcript: Transcript) -> None:
        self._transcript = transcript
        for turn in (turns := transcript.resume()):
            self._history.add(turn)
        self._call.reporter.note(f"Remembering {name}, which has {counted(len(turns), 'turn')}.")

    def run(self) -> None:
        if self._is_interactive:
            signal.signal(signal.SIGTERM, _end)  # which otherwise acts as Ctrl-C does
            self._call.reporter.note(f"Ask a question. {COMMANDS}")
        earlier = [turn.question for turn in self._history.turns]
        for line in map(str.strip, _typed(earlier) if self._is_interactive else _piped()):
            if line in ("/quit", "/exit") or (self._is_interactive and line in ("quit", "exit")):
                break
            is_order = re.fullmatch(r"/[a-z?]*", line)  # a question may begin with a path
            if is_order or (self._is_interactive and line in ("help", "?")):
                self._obey(line)
            elif line:
                self._take_turn(line)
        if not self._all_valid:
            raise typer.Exit(Exit.SOME_INPUT_BAD)

    def _obey(self, order: str) -> None:
        reporter = self._call.reporter
        if order == "/new":
            kept = " The remembered conversation stays as it was." * bool(self._transcript)
            self._history, self._transcript, self._last = _Window(), None, None
            reporter.note(f"Starting afresh.{kept}")
        elif order != "/sources":
            reporter.note(COMMANDS)
        elif not (self._last and self._last.sources):
            reporter.note("There are no sources to show.")
        elif not self._call.json:  # which has them already
            AnswerPrinter(self._settings, reporter).print_sources(self._last)
            say()

    def _take_turn(self, message: str) -> None:
        """A turn that fails or is stopped is no part of the conversation."""
        printer = AnswerPrinter(self._settings, self._call.reporter)
        try:
            check_question(message)
            self._last = answer = self._ask(message, printer)
        except KeyboardInterrupt:
            if not self._is_interactive:
                raise
            self._call.reporter.note("\nStopped.")
            return
        except StatecacheError as error:
            if not (self._is_interactive or isinstance(error, UsageError)):
                raise
            print_error(str(error))
            if self._call.json:
                code = InputError.code if isinstance(error, UsageError) else error.code
                print_json({"error": {"code": code, "message": str(error)}})
            self._all_valid &= self._is_interactive
            return

        turn = Turn(message, answer.answer)
        if self._transcript:  # first, so that whatever was answered is kept
            self._transcript.append(turn)
        self._history.add(turn)
        if self._call.json:
            print_json(answer)
        elif self._call.quiet:
            printer.finish(answer, alone=True)
        elif not self._is_noted(answer):
            printer.finish_turn(answer)
        else:
            say(NOTED + " /sources shows a passage that may bear on it." * (not answer.declined))
            say()

    def _is_noted(self, answer: Answer) -> bool:
        """A sentence with no "I" or "my" may be an order, and so is answered if it can be."""
        from statecache.query.wording import is_personal, only_tells  # which are slow to import

        may_withhold = bool(self._settings.min_confidence) and is_personal(answer.question)
        return only_tells(answer.question) and (answer.declined or may_withhold)

    def _ask(self, message: str, printer: AnswerPrinter) -> Answer:
        """The model runs in another thread, so Ctrl-C stops it only where that is safe."""
        call, history = self._call, [*self._history.turns]
        grows = sys.stdout.isatty() and not (call.json or self._settings.min_confidence)
        with closing(self._cache.stream(message, history=history, **call.options)) as pieces:
            while isinstance(piece := next(pieces), str):
                if grows:
                    printer.grow(piece)
        return piece


class _Window:
    """The latest turns, as many as a history may have. Old answers are never read, and so go."""

    def __init__(self) -> None:
        self.turns, self._chars = deque[Turn](), 0

    def add(self, turn: Turn) -> None:
        self.turns.append(turn)
        self._chars += len(turn.question + turn.answer)
        if len(self.turns) > RECENT_TURNS:
            old = self.turns[-RECENT_TURNS - 1]
            self.turns[-RECENT_TURNS - 1] = Turn(old.question)
            self._chars -= len(old.answer)
        while len(self.turns) > MAX_HISTORY_TURNS or self._chars > MAX_HISTORY_CHARS:
            oldest = self.turns.popleft()
            self._chars -= len(oldest.question + oldest.answer)


def _typed(earlier: Iterable[str]) -> Iterator[str]:
    """The prompt goes to stderr if stdout is no terminal. Ctrl-C clears the line."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import InMemoryHistory
    from prompt_toolkit.output import create_output

    output = create_output(always_prefer_tty=True)
    session = PromptSession[str]("> ", history=InMemoryHistory([*earlier]), output=output)
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):
                yield session.prompt()


def _piped() -> Iterator[str]:
    return (line.decode("utf-8-sig", "surrogateescape") for line in sys.stdin.buffer)


def _end(*_: object) -> NoReturn:
    sys.exit(Exit.INTERRUPTED)
