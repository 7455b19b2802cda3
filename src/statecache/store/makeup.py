"""All that shaped a store's chunks, vectors and states."""

from pathlib import PurePath

import msgspec

from statecache.config import CodecName


class Pinned(msgspec.Struct, frozen=True):
    """A model or an embedder: what it was called, where it lies, and what it is."""

    name: str
    folder: str  # relative to the store, if that has its own copy
    digest: str

    @property
    def is_copy(self) -> bool:
        return not PurePath(self.folder).is_absolute()


class Makeup(msgspec.Struct, frozen=True):
    model: Pinned
    embedder: Pinned | None
    chunk_tokens: int
    codec: CodecName
    prefix: str
    separator: str
    state_bytes: int  # of one, known here so that planning needs no model

    def about_states(self) -> dict[str, str]:
        """What a shard says of itself."""
        return {"model": self.model.digest, "codec": self.codec}

    @property
    def for_chunks(self) -> object:
        return self.model.digest, self.chunk_tokens, self.separator

    @property
    def for_vectors(self) -> object:
        return self.embedder and self.embedder.digest

    @property
    def for_states(self) -> object:
        return self.model.digest, self.codec, self.prefix, self.separator

    @property
    def for_readers(self) -> object:
        return self.for_vectors, self.for_states
