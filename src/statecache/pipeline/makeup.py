"""What a new store will be made of."""

from pathlib import Path

from statecache.config import BUILTIN, NO_EMBEDDER, Choices, CodecName
from statecache.errors import UsageError
from statecache.model.folder import BUILTIN_FOLDER, find_model
from statecache.model.tokenizer import Prompts
from statecache.pipeline.setup import pin
from statecache.retrieve.embedder import find_embedder
from statecache.store.store import Makeup

AUTO_CODEC: CodecName = "int8"
LEAST_TEXT_TOKENS = 6  # one character can take four


def new_makeup(choices: Choices) -> tuple[Makeup, Path | None]:
    """Downloads and checks the model and the embedder. Also names a model for the store to copy."""
    model = find_model(choices.resolve().model)
    settings = choices.resolve(model.settings)
    least = len(Prompts(model.tokenizer, settings).separator) + LEAST_TEXT_TOKENS
    if settings.chunk_tokens < least:
        raise UsageError(
            f"the separator leaves no room for text: use --chunk-tokens {least} or more"
        )
    makeup = Makeup(
        pin(model),
        None if settings.embedder == NO_EMBEDDER else find_embedder(settings.embedder),
        settings.chunk_tokens,
        AUTO_CODEC if settings.codec == "auto" else settings.codec,
        settings.prefix,
        settings.separator,
    )
    return makeup, BUILTIN_FOLDER if model.name == BUILTIN else None
