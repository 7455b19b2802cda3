import tempfile
from dataclasses import replace
from pathlib import Path

from statecache.cli.encode import print_encoded
from statecache.cli.options import ENCODING, ENGINE, Call, command
from statecache.cli.sources import AnswerPrinter
from statecache.cli.terminal import print_json, say, styled
from statecache.config import BUILTIN, NO_EMBEDDER, Choices
from statecache.errors import DownloadError
from statecache.progress import Reporter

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
    from statecache.pipeline.encode import encode

    choices, reporter = _with_what_can_be_had(call.choices, call.reporter), call.reporter
    with tempfile.TemporaryDirectory(prefix="statecache-demo-") as folder:
        encoded = encode(Path(folder), [DOCUMENTS], choices, reporter)
        with replace(call, store=Path(folder), choices=choices).open(many=False) as cache:
            settings, answers = cache.load(), [*map(cache.query, QUESTIONS)]

    if call.json:
        print_json({"encode": encoded, "answers": answers})
        return
    if not call.quiet:
        print_encoded(encoded)
    for answer in answers:
        say(styled(f'\n$ statecache query "{answer.question}"', fg="cyan"))
        AnswerPrinter(settings, reporter).finish(answer, alone=call.quiet)
    if choices.resolve().model == BUILTIN:
        reporter.note(
            "These answers are the builtin model's. It is small, quotes only a few words, and is "
            "often wrong."
        )


def _with_what_can_be_had(choices: Choices, reporter: Reporter) -> Choices:
    """Only a default is replaced: a model that the user has named must work, or fail."""
    from statecache.model.folder import find_model
    from statecache.retrieve.embedder import find_embedder

    for name, find, fallback, instead in (
        ("model", find_model, BUILTIN, "the much weaker builtin model"),
        ("embedder", find_embedder, NO_EMBEDDER, "BM25"),
    ):
        if name not in choices:
            try:
                find(getattr(choices.resolve(), name))
            except DownloadError:
                reporter.warn(
                    f"the {name} could not be downloaded, so the demo goes on with {instead}"
                )
                choices = choices.with_flags(**{name: fallback})
    return choices
