"""The options that commands share, each declared once, and what they amount to."""

import inspect
import os
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from statecache import hub
from statecache.cli.described import DESCRIBED
from statecache.cli.terminal import TerminalReporter, print_json
from statecache.errors import Exit, UsageError
from statecache.settings import (
    ENVIRONMENT_PREFIX,
    LISTED,
    QUESTION_SETTINGS,
    SETTING_NAMES,
    Overrides,
    Settings,
    flag_name,
)
from statecache.store.location import locate, named_store

if TYPE_CHECKING:
    from statecache.api import StateCache
    from statecache.serve.client import Remote

Result = TypeVar("Result")
Command = Callable[..., None]

_PLACES = {
    "store": ("DIR", "By default the nearest .statecache."),
    "config": ("FILE", "Settings; by default the statecache.toml beside the store."),
}
# For the parser, by the name of the value. Values are then checked with the other settings'.
_KINDS = {"N": int, "SHARE": float, "P": float, "T": float, "DIR": Path, "FILE": Path}
# The help shows these defaults. Others depend on the store, the model or the machine, or are none.
_PLAIN_DEFAULTS = ("k", "retriever", "candidates", "compose", "weighting", "on_miss")
_SWITCHES = {
    "json": (["--json"], "Print one JSON object."),
    "quiet": (["-q", "--quiet"], "Print only the result and warnings."),
    "debug": (["--debug"], "Show a traceback on failure."),
}

_OTHER_VARIABLES = ("store", "config", "token")
_UNSET: tuple[object, ...] = (None, [])

ENCODING = ("model", "embedder", "chunk_tokens", "codec", "codec_tolerance", "codec_size")
RETRIEVAL = ("k", "retriever", "path", "reranker", "candidates")
ANSWERING = ("weighting", "normalise", "reread", "decode", "max_tokens", "min_confidence")
ENGINE = ("threads", "device", "backend", "precision")

Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override; repeatable.")
]


@dataclass(frozen=True)
class Call:
    """What the shared options of one command line come to."""

    store: Path
    overrides: Overrides
    json: bool
    quiet: bool
    reporter: TerminalReporter
    names_store: bool  # by its flag or its variable

    @property
    def options(self) -> dict[str, Any]:
        """The flags that are for a question."""
        return {name: it for name, it in self.overrides.flags.items() if name in QUESTION_SETTINGS}

    def open(self, *, many: bool) -> "StateCache":
        from statecache.api import StateCache

        return StateCache(self.store, self.overrides, self.reporter, many)

    def reach(self, *, many: bool = False) -> "StateCache | Remote":
        """The server, if there is one, or else the store itself."""
        if not self.overrides.resolve().server:
            return self.open(many=many)
        from statecache.serve.client import Remote

        return Remote(self.overrides, self.store if self.names_store else None, self.reporter)

    def show(self, result: Result, for_people: Callable[[Result], None]) -> None:
        print_json(result) if self.json else for_people(result)

    def report(self, result: Result, for_people: Callable[[Result], None]) -> None:
        """The same for what a command has done, which `-q` leaves unsaid."""
        if self.json or not self.quiet:
            self.show(result, for_people)

    def exit_unless(self, finished: bool) -> None:
        if not finished:
            self.reporter.note("--max-time is up: run it again to go on")
            raise typer.Exit(Exit.WORK_LEFT)


def command(*shared: str) -> Callable[[Command], Command]:
    """Give a command the `shared` options and those of every command; it receives a `Call`."""

    def decorate(function: Command) -> Command:
        names = (*shared, "config", *_SWITCHES)

        def run(**arguments: Any) -> None:
            given = {name: value for name in names if (value := arguments.pop(name)) not in _UNSET}
            function(_make_call(given), **arguments)

        _, *own = inspect.signature(function).parameters.values()
        run.__signature__ = inspect.Signature([*own, *map(_parameter, names)])  # type: ignore[attr-defined]
        run.__annotations__, run.__doc__ = {}, function.__doc__
        return run

    return decorate


def parse_assignments(assignments: list[str] | None) -> dict[str, Any]:
    """A value is TOML if it parses as such, and else a string."""
    values = {}
    for assignment in assignments or ():
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UsageError(f"--set {assignment} has no value: write --set KEY=VALUE")
        try:
            values[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            values[key] = text
    return values


def _parameter(name: str) -> inspect.Parameter:
    if name in _SWITCHES:
        flags, description = _SWITCHES[name]
        annotation, default = Annotated[bool, typer.Option(*flags, help=description)], False
    else:
        metavar, description = DESCRIBED.get(name) or _PLACES[name]
        kind: Any = _KINDS.get(metavar, str) if metavar else Settings.__annotations__[name]
        kind = list[str] if name in LISTED else kind
        if name in _PLAIN_DEFAULTS:
            description += f"  [default: {getattr(Settings(), name)}]"
        option = typer.Option(flag_name(name), metavar=metavar, help=description)
        annotation, default = Annotated[kind | None, option], None
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, keyword, default=default, annotation=annotation)


def _make_call(given: dict[str, Any]) -> Call:
    flags = {name: given[name] for name in SETTING_NAMES if name in given}
    hub.REPORTER.set(reporter := TerminalReporter(given["quiet"]))
    store, overrides = locate(given.get("store"), given.get("config"), flags, reporter.warn)
    _tame_libraries(overrides.resolve().threads)
    known = {ENVIRONMENT_PREFIX + name.upper() for name in (*SETTING_NAMES, *_OTHER_VARIABLES)}
    for variable in sorted(os.environ.keys() - known):
        if variable.startswith(ENVIRONMENT_PREFIX):
            reporter.warn(f"{variable} is not a setting, and has no effect: check its spelling")
    is_named = bool(named_store(given.get("store")))
    return Call(store, overrides, given["json"], given["quiet"], reporter, is_named)


def _tame_libraries(threads: int) -> None:
    """They read these when imported, which none of them has been yet."""
    os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = str(threads)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # numpy multiplies nothing large, and its pool spins
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")  # unset, it warns after a fork
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # hub.py reports for itself
