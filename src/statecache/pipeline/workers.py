"""Who does the model work of `encode`: this process, or a cluster of ones like it."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

from statecache.arrays import Floats
from statecache.model.state import Packed
from statecache.pipeline.reader import Reader
from statecache.retrieve.embedder import Embedder
from statecache.store.makeup import Pinned

Page = list[tuple[int, str]]  # texts, each after its id
Keyed = tuple[str, str]  # a state's key, and its text


class Made(NamedTuple):
    key: str
    tokens: int
    packed: Packed
    summary: bytes


# Both take their input only as they need it, and may answer in any order.
Embed = Callable[[Iterable[Page]], Iterator[dict[int, Floats]]]
Read = Callable[[Iterable[Keyed]], Iterator[Made]]


class Workers(Protocol):
    """Each method loads a model, and returns what puts it to work."""

    def embedding(self, pinned: Pinned, threads: int) -> Embed: ...

    def reading(self, reader: Reader) -> Read: ...


class ThisProcess:
    def embedding(self, pinned: Pinned, threads: int) -> Embed:
        embedder = Embedder(pinned, threads, bulk=True)
        return lambda pages: ({id: embedder.embed(text) for id, text in page} for page in pages)

    def reading(self, reader: Reader) -> Read:
        _ = reader.engine  # or a model with no prefix would load in the time of its first chunk
        prefix = reader.read_prefix()

        def read(texts: Iterable[Keyed]) -> Iterator[Made]:
            chunks = ((key, reader.prompts.chunk(text)) for key, text in texts)
            for key, tokens, (packed, summary) in reader.read_chunks(chunks, prefix):
                yield Made(key, len(tokens), packed, summary.tobytes())

        return read
