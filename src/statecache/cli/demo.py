import tempfile
from dataclasses import replace
from pathlib import Path

from statecache.cli.encode import print_encoded
from statecache.cli.options import ENCODING, ENGINE, Call, command
from statecache.cli.sources import AnswerPrinter
from statecache.cli.terminal import print_json, say, styled
from statecache.config import BUILTIN, NO_EMBEDDER
from statecache.errors import DownloadError


@command(*ENCODING, *ENGINE)
def demo(call: Call) -> None:
    """Encode a sample corpus, and answer questions about it."""
    from statecache.measure.sample import SAMPLE_CORPUS, sample_questions
    from statecache.pipeline.encode import encode
    from statecache.retrieve.embedder import find_embedder

    choices, reporter = call.choices, call.reporter
    if "embedder" not in choices:
        try:
            find_embedder(choices.resolve().embedder)
        except DownloadError:
            reporter.warn("the embedder could not be downloaded, so the demo goes on with BM25")
            choices = choices.with_flags(embedder=NO_EMBEDDER)

    with tempfile.TemporaryDirectory(prefix="statecache-demo-") as folder:
        encoded = encode(Path(folder), [SAMPLE_CORPUS], choices, reporter)
        with replace(call, store=Path(folder), choices=choices).open(many=False) as cache:
            settings, answers = cache.load(), [*map(cache.query, sample_questions())]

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
            "The builtin model is small. These questions suit it, and it gets many others wrong."
        )
