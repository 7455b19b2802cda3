"""Choosing a model: `models`."""

from typing import TYPE_CHECKING

from statecache.cli.options import Call, command
from statecache.cli.terminal import print_table
from statecache.progress import human_bytes

if TYPE_CHECKING:
    from statecache.maintain.models import ListedModel


@command()
def models(call: Call) -> None:
    """List the packaged models and the presets, with their sizes.

    In a store, a chunk takes a fixed size plus a size for each token. Nothing is downloaded.
    """
    from statecache.maintain.models import list_models

    listed = list_models()
    header = "encode with", "download", "here", "per chunk", "per token"
    call.show({"models": listed}, lambda _: print_table([header, *map(_row, listed)], header=True))
    if not call.json:
        call.reporter.note("A download counts the weights, to which a tokenizer adds a few MB.")
        call.reporter.note("Except for the reader, states are sized for int8: auto's are smaller.")


def _row(model: "ListedModel") -> tuple[str, ...]:
    download, state, token = (
        human_bytes(size) if size else "-"
        for size in (model.download_bytes, model.state_bytes, model.token_bytes)
    )
    here = "yes" if model.downloaded else "no"
    return f"{model.option} {model.name}", download, here, state, token
