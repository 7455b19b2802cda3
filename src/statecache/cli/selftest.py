"""Seeing that an installation works: `demo` and `doctor`."""

import tempfile
from dataclasses import replace
from pathlib import Path

import typer

from statecache.cli.answers import AnswerPrinter
from statecache.cli.encode import print_encoded
from statecache.cli.options import ENCODING, ENGINE, Call, command
from statecache.cli.terminal import print_json, print_table, say, short_commits, styled
from statecache.errors import DownloadError, Exit
from statecache.progress import Reporter
from statecache.settings import BUILTIN, NO_EMBEDDER
from statecache.settings.overrides import Overrides

DOCUMENTS = Path(__file__).parents[1] / "assets" / "demo"
# A fact, a how-to, a "no", and one that the documents do not answer.
QUESTIONS = (
    "Which port does the dashboard use?",
    "How do I restore a single file?",
    "Can I use the lathe when I am alone in the workshop?",
    "How much does it cost to park at the workshop?",
)


@command(*ENCODING, *ENGINE)
def demo(call: Call) -> None:
    """Encode sample documents, and answer questions about them."""
    from statecache.ingest.encode import encode

    overrides, reporter = _with_fallbacks(call.overrides, call.reporter), call.reporter
    with tempfile.TemporaryDirectory(prefix="statecache-demo-") as folder:
        encoded = encode(Path(folder), [DOCUMENTS], overrides, reporter)
        with replace(call, store=Path(folder), overrides=overrides).open(many=False) as cache:
            settings, answers = cache.load(), [*map(cache.query, QUESTIONS)]

    if call.json:
        print_json({"encode": encoded, "answers": answers})
        return
    if not call.quiet:
        print_encoded(encoded)
    for answer in answers:
        say(styled(f'\n$ statecache query "{answer.question}"', fg="cyan"))
        AnswerPrinter(settings, reporter).finish(answer, alone=call.quiet)
    if overrides.resolve().model == BUILTIN:
        reporter.note(
            "These answers are the builtin model's. It is small, quotes only a few words, and is "
            "often wrong."
        )


def _with_fallbacks(overrides: Overrides, reporter: Reporter) -> Overrides:
    """Only a default is replaced: a model that the user has named must work, or fail."""
    from statecache.model.folder import find_model
    from statecache.retrieve.embedder import find_embedder

    for name, find, fallback, instead in (
        ("model", find_model, BUILTIN, "the much weaker builtin model"),
        ("embedder", find_embedder, NO_EMBEDDER, "BM25"),
    ):
        if name not in overrides:
            try:
                find(getattr(overrides.resolve(), name))
            except DownloadError:
                reporter.warn(
                    f"the {name} could not be downloaded, so the demo goes on with {instead}"
                )
                overrides = overrides.with_flags(**{name: fallback})
    return overrides


@command("model", *ENGINE, "store")
def doctor(call: Call) -> None:
    """Show the back end, and check that the model loads and runs."""
    from statecache.maintain.doctor import examine

    report = examine(call.store, call.overrides)
    if call.json:
        print_json(report)
    else:
        shown = (check for check in report.checks if not (call.quiet and check.ok))
        print_table(("ok" if c.ok else "FAILED", c.name, short_commits(c.detail)) for c in shown)
    if not report.ok:
        raise typer.Exit(Exit.FAILED)
