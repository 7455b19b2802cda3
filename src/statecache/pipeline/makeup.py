"""What a new or a rebuilt store will be made of."""

import os

from msgspec.structs import replace

from statecache.codec.packing import pack
from statecache.config import BUILTIN, NO_EMBEDDER, Choices, CodecName, Settings
from statecache.errors import UsageError
from statecache.model.folder import Model, find_model, open_model
from statecache.model.state import zero_state
from statecache.model.tokenizer import Prompts
from statecache.pipeline.setup import pin
from statecache.retrieve.embedder import find_embedder
from statecache.store.makeup import Makeup, Pinned
from statecache.store.shard_files import size_of
from statecache.store.store import Originals, Store

AUTO_CODEC: CodecName = "int8"
LEAST_TEXT_TOKENS = 6  # one character can take four


def new_makeup(choices: Choices) -> tuple[Makeup, Originals]:
    """Downloads and checks the model and the embedder."""
    model = find_model(choices.resolve().model)
    settings = choices.resolve(model.settings)
    return _makeup(model, settings, _embedder(settings.embedder))


def rebuilt_makeup(store: Store, choices: Choices) -> tuple[Makeup, Originals]:
    """What is not chosen anew stays, but another model brings its own way of reading."""
    old = store.makeup()
    if "model" in choices or old.model.name == BUILTIN:
        model = find_model(choices.resolve().model)
    elif os.path.isdir(folder := store.folder / old.model.folder):
        model = open_model(folder, old.model.name)
    else:
        model = find_model(old.model.name)
    is_same = model.digest == old.model.digest
    kept = ("codec", "chunk_tokens", "prefix", "separator") if is_same else ("codec",)
    settings = choices.resolve({name: getattr(old, name) for name in kept}, model.settings)
    embedder = _embedder(settings.embedder) if "embedder" in choices else old.embedder
    makeup, originals = _makeup(model, settings, embedder)
    if model.weights.folder == store.folder / old.model.folder:
        makeup = replace(makeup, model=replace(makeup.model, folder=old.model.folder))
    return makeup, originals


def _embedder(name: str) -> Pinned | None:
    return None if name == NO_EMBEDDER else find_embedder(name)


def _makeup(model: Model, settings: Settings, embedder: Pinned | None) -> tuple[Makeup, Originals]:
    least = len(Prompts(model.tokenizer, settings).separator) + LEAST_TEXT_TOKENS
    if settings.chunk_tokens < least:
        raise UsageError(
            f"the separator leaves no room for text: use --chunk-tokens {least} or more"
        )
    codec = AUTO_CODEC if settings.codec == "auto" else settings.codec
    makeup = Makeup(
        *(pin(model), embedder, settings.chunk_tokens, codec, settings.prefix, settings.separator),
        state_bytes=size_of(pack(zero_state(model.config), codec)),
    )
    # The store keeps its own copy of the builtin model, which an upgrade would replace.
    return makeup, {"model": model.files()} if model.name == BUILTIN else {}
