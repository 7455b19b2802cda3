"""Matching what the user asks for with what a store was made of."""

import os
from functools import cached_property
from pathlib import Path

import msgspec

from statecache.config import BUILTIN, NO_EMBEDDER, Choices, CodecName, Settings, Values, flag_name
from statecache.errors import DamagedStoreError, IncompatibleError, ModelError, UsageError
from statecache.model.folder import Model, find_model, open_model, own_settings
from statecache.model.tokenizer import Prompts
from statecache.pipeline.reader import Reader
from statecache.retrieve.embedder import embedder_digest, find_embedder
from statecache.store.store import Makeup, Pinned, Store

AUTO_CODEC: CodecName = "int8"
LEAST_TEXT_TOKENS = 6  # one character can take four
SECOND_STORE = "leave it out, or encode into a second --store"


def new_makeup(choices: Choices) -> Makeup:
    """What a new store will be made of. Downloads and checks the model and the embedder."""
    model = find_model(choices.resolve().model)
    settings = choices.resolve(model.settings)
    least = len(Prompts(model.tokenizer, settings).separator) + LEAST_TEXT_TOKENS
    if settings.chunk_tokens < least:
        raise UsageError(
            f"the separator leaves no room for text: use --chunk-tokens {least} or more"
        )
    return Makeup(
        _pin(model),
        None if settings.embedder == NO_EMBEDDER else find_embedder(settings.embedder),
        settings.chunk_tokens,
        AUTO_CODEC if settings.codec == "auto" else settings.codec,
        settings.prefix,
        settings.separator,
    )


class Setup:
    """The model and embedder of an existing store, opened when first needed.

    Any choice that would give other chunks, vectors or states than the store's is refused.
    """

    def __init__(self, store: Store, choices: Choices) -> None:
        self.store, self.choices, self.makeup = store, choices, store.makeup()
        self._fixed: Values = {
            name: getattr(self.makeup, name)
            for name in ("chunk_tokens", "codec", "prefix", "separator")
        }
        # All that `search` needs, with no need for the model to be there.
        self.chosen = choices.resolve(self._fixed, own_settings(self._model_folder()))
        for name, value in self._fixed.items():
            wanted = getattr(self.chosen, name)
            if wanted != value and (name, wanted) != ("codec", "auto"):
                raise self._refusal(name, value, wanted)

    @cached_property
    def reader(self) -> Reader:
        model = self._open_model()
        settings: Settings = self.choices.resolve(model.settings)
        return Reader(model, msgspec.structs.replace(settings, **self._fixed))

    @cached_property
    def embedder(self) -> Pinned | None:
        pinned, name = self.makeup.embedder, self._other_name("embedder", self.makeup.embedder)
        if name is not None and (pinned is None or name == NO_EMBEDDER):
            raise self._refusal("embedder", pinned.name if pinned else NO_EMBEDDER, name)
        if pinned is None:
            return None
        if name is None and os.path.isdir(pinned.folder):
            found = msgspec.structs.replace(pinned, digest=embedder_digest(Path(pinned.folder)))
        else:
            found = find_embedder(name or pinned.name)
        if found.digest != pinned.digest:
            raise self._refusal("embedder", pinned.name, found.name)
        return found

    def check_and_remember(self, *, will_read: bool) -> None:
        """Refuse another model or embedder; note where the store's own now lie, if they moved."""
        model = self.makeup.model
        if will_read or "model" in self.choices:
            found = self.reader.model
            model = model if BUILTIN in (model.name, found.name) else _pin(found)
        makeup = msgspec.structs.replace(self.makeup, model=model, embedder=self.embedder)
        if makeup != self.makeup:
            self.store.set_makeup(makeup)

    def _model_folder(self) -> Path:
        pinned = self.makeup.model
        return self.store.model_copy if pinned.name == BUILTIN else Path(pinned.folder)

    def _open_model(self) -> Model:
        pinned = self.makeup.model
        if name := self._other_name("model", pinned):
            model = find_model(name)
        elif pinned.name == BUILTIN:
            return self._open_model_copy()
        elif os.path.isdir(pinned.folder):
            model = open_model(Path(pinned.folder), pinned.name)
        elif pinned.name == pinned.folder:
            raise ModelError(f"the store's model is no longer at {pinned.folder}: give --model")
        else:
            model = find_model(pinned.name)
        if model.digest != pinned.digest:
            raise self._refusal("model", pinned.name, model.name)
        return model

    def _open_model_copy(self) -> Model:
        """`builtin` means the store's own copy, which an upgrade of statecache leaves alone."""
        try:
            model = open_model(self.store.model_copy, BUILTIN)
            if model.digest == self.makeup.model.digest:
                return model
        except ModelError:
            pass
        raise DamagedStoreError(
            f"{self.store.model_copy} is damaged: restore it, or delete the store and encode again"
        )

    def _other_name(self, setting: str, pinned: Pinned | None) -> str | None:
        """The name that the user gave, unless it is the store's, with or without its commit."""
        name: str = getattr(self.chosen, setting)
        own = pinned.name if pinned else NO_EMBEDDER
        return name if setting in self.choices and name not in (own, own.split("@")[0]) else None

    def _refusal(self, setting: str, own: object, wanted: object) -> IncompatibleError:
        if own == wanted:
            return IncompatibleError(
                f"the {setting} {own} has changed since {self.store.folder} was made: "
                "put the old one back, or encode into a second --store"
            )
        given = flag_name(setting) if setting in self.choices.flags else f"the setting {setting}"
        return IncompatibleError(
            f"{given} is {wanted!r}, but {self.store.folder} was made with {own!r}: {SECOND_STORE}"
        )


def _pin(model: Model) -> Pinned:
    return Pinned(model.name, str(model.weights.folder), model.digest)
