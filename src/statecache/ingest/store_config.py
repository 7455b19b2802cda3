"""The configuration of a new or a rebuilt store."""

import math
import os
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from statecache.codec.auto import why_unsuited
from statecache.codec.packing import packed_bytes
from statecache.engine.chunk_encoder import ChunkEncoder
from statecache.engine.plan import plan_engine
from statecache.errors import ModelError, UsageError
from statecache.model.folder import Model, find_model, has_packaged_base, open_model
from statecache.model.state import recurrent_shapes, require_room
from statecache.model.tokenizer import Prompts
from statecache.retrieve.embedder import find_embedder
from statecache.session import pin
from statecache.settings import NO_EMBEDDER, PACKAGED_MODELS, Settings
from statecache.settings.overrides import Overrides
from statecache.store.config import CHUNK_SETTINGS, CODEC_SETTINGS, Pinned, StoreConfig
from statecache.store.store import Originals, Store

MIN_TEXT_TOKENS = 6  # one character can take four


def new_config(overrides: Overrides) -> tuple[StoreConfig, Originals]:
    """Downloads and checks the model and the embedder."""
    model = find_model(overrides.resolve().model)
    settings = overrides.resolve(model.settings)
    can_calibrate = _check_codec(overrides, settings, model)
    return _store_config(model, settings, _embedder(settings.embedder), can_calibrate)


def rebuilt_config(store: Store, overrides: Overrides) -> tuple[StoreConfig, Originals]:
    """Settings that are not given stay, but another model brings its own chunks and tolerance."""
    old = store.config()
    folder = store.folder / old.model.folder
    if "model" in overrides:
        model = find_model(overrides.resolve().model)
    elif old.model.name in PACKAGED_MODELS:
        model = _superseded_reader(old.model, folder) or find_model(old.model.name)
    elif os.path.isdir(folder):
        model = open_model(folder, old.model.name)
    else:
        model = find_model(old.model.name)
    is_same = model.digest == old.model.digest
    kept = old.settings(CODEC_SETTINGS + (CHUNK_SETTINGS if is_same else ()))
    if not is_same:
        kept.pop("codec_tolerance", None)
        if not model.config.has_mamba2:  # a size that suits a state would ruin a chunk's keys
            kept.pop("codec_size", None)
    settings = overrides.resolve(kept, model.settings)
    can_calibrate = _check_codec(overrides, settings, model)
    embedder = _embedder(settings.embedder) if "embedder" in overrides else old.embedder
    config, originals = _store_config(model, settings, embedder, can_calibrate)
    if is_same and config.precision is None:
        config = replace(config, precision=old.precision)
    if model.folder == folder:
        return replace(config, model=replace(config.model, folder=old.model.folder)), {}
    return config, originals


def _superseded_reader(pinned: Pinned, folder: Path) -> Model | None:
    """The store's copy, if the package's reader has another base: that takes `--model reader`."""
    with suppress(ModelError):
        if not has_packaged_base(folder, pinned.name):
            kept = open_model(folder, pinned.name)
            return kept if kept.digest == pinned.digest else None
    return None


def _check_codec(overrides: Overrides, settings: Settings, model: Model) -> bool:
    """Refuse the flags that it would not use. Returns whether it can be calibrated."""
    if settings.codec != "auto":
        overrides.forbid("codec_tolerance", "codec_size", because=f"to --codec {settings.codec}")
        return False
    if lack := why_unsuited(model, Prompts(model.tokenizer, settings)):
        overrides.forbid("codec_tolerance", "codec_size", because=f"to a model with {lack}")
        return False
    if settings.codec_size is not None:
        overrides.forbid("codec_tolerance", because="with --codec-size")
    return True


def _embedder(name: str) -> Pinned | None:
    return None if name == NO_EMBEDDER else find_embedder(name)


def _store_config(
    model: Model, settings: Settings, embedder: Pinned | None, can_calibrate: bool
) -> tuple[StoreConfig, Originals]:
    prompts, config = Prompts(model.tokenizer, settings), model.config
    plan_engine(settings, config)
    if settings.max_state_size != 0:  # or only the chunks that a question needs are ever read
        require_room(config, len(prompts.prefix) + settings.chunk_tokens, "lower --chunk-tokens")
    minimum = len(prompts.separator) + MIN_TEXT_TOKENS
    if settings.chunk_tokens < minimum:
        raise UsageError(
            f"the separator leaves no room for text: use --chunk-tokens {minimum} or more"
        )
    state_bytes, token_bytes = packed_bytes(config, ChunkEncoder(model, settings).codec)
    fixed = {name: getattr(settings, name) for name in CODEC_SETTINGS + CHUNK_SETTINGS}
    if not can_calibrate:
        fixed |= {"codec_tolerance": None, "codec_size": None}
    elif settings.codec_size is not None:
        fixed["codec_tolerance"] = None
        minimum = 4 * math.prod(recurrent_shapes(config).log_decay) if config.has_states else 0
        if settings.codec_size < minimum:
            raise UsageError(f"a state's decays alone take {minimum:,} bytes: raise --codec-size")
    made = StoreConfig(
        model=pin(model),
        embedder=embedder,
        can_calibrate=can_calibrate,
        state_bytes=state_bytes,
        token_bytes=token_bytes,
        precision=settings.precision,
        **fixed,
    )
    # The store keeps its own copy of a model of the package, which an upgrade would replace.
    return made, {"model": model.files(with_base=False)} if model.name in PACKAGED_MODELS else {}
