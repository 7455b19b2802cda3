from functools import partial
from typing import Annotated

import typer

from statecache.answer import check_question
from statecache.cli.options import RETRIEVAL, Call, command
from statecache.cli.sources import print_found


@command(*RETRIEVAL, "embedder", "threads", "store", "server")
def search(call: Call, question: Annotated[str, typer.Argument(metavar="QUESTION")]) -> None:
    """Show the chunks that best match a question."""
    check_question(question)
    found = call.reach().search(question, **call.options)
    call.show(found, partial(print_found, reporter=call.reporter))
