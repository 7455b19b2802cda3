from typing import Annotated

import typer

from statecache.cli.options import RETRIEVAL, Call, command
from statecache.cli.sources import print_found


@command(*RETRIEVAL, "embedder", "threads", "store")
def search(call: Call, question: Annotated[str, typer.Argument(metavar="QUESTION")]) -> None:
    """Show the chunks that best match a question."""
    from statecache.pipeline.search import Searcher, check_question
    from statecache.pipeline.setup import Setup
    from statecache.store.store import Store

    check_question(question)
    with Store.reading(call.store, call.reporter.warn) as store:
        setup = Setup(store, call.choices)
        found = Searcher(setup, setup.chosen, call.reporter).search(question)
    call.show(found, print_found)
