"""A source of questions as `query` would meet it: encoded into a store, and searched.

Stores and hits are kept in the user's cache, as every stage needs them again.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from statecache.cache import cache_folder, cached_bytes
from statecache.codec.auto import Profiles
from statecache.codec.kv import KVCodec
from statecache.codec.packing import KV_PARTS, unpack_part
from statecache.decode.sentences import Sentences, sentences_of
from statecache.engine.plan import torch_device
from statecache.errors import InputError
from statecache.eval.records import read_rows
from statecache.files import digest
from statecache.ingest.encode import Options, encode
from statecache.model.folder import Model
from statecache.model.state import Packed
from statecache.model.tokenizer import Prompts
from statecache.progress import SILENT, Reporter, counted
from statecache.query.follow_up import follow
from statecache.query.search import Searcher
from statecache.session import Session
from statecache.settings import Settings
from statecache.settings.overrides import Overrides
from statecache.store.chunks import Chunk
from statecache.store.shards import PREFIX_KEY
from statecache.store.store import Store
from statecache.train.data.sources import matching_files
from statecache.train.reader.labelled import Labelled, read_data_set, without_spaces
from statecache.train.recipe import ReaderSource

HITS = 16
STORE_SETTINGS = ("chunk_tokens", "prefix", "separator", "embedder")

Place = tuple[int, int]  # the number of a chunk, and of a sentence in it


class Question(NamedTuple):
    row: Labelled
    evidence: list[Place]  # the one with the key comes first
    key: list[int]  # the tokens of the short answer, or of a phrase that any answer must hold
    hits: list[tuple[int, float]]  # chunks and their scores, the best first


class Corpus(NamedTuple):
    name: str
    store: Path
    chunks: list[Chunk]
    sentences: list[Sentences]
    stored: "StoredStates"
    questions: list[Question]


def load_corpora(
    source: ReaderSource, data: Path, model: Model, settings: Settings, reporter: Reporter
) -> list[Corpus]:
    profile = Profiles.of_model(model, Prompts(model.tokenizer, settings)).kv
    codec = profile and KVCodec.allocated(profile, settings.codec_tolerance)
    return [_search(*each, model, settings, codec, reporter) for each in read_source(source, data)]


def read_source(source: ReaderSource, data: Path) -> Iterator[tuple[str, Path, list[Labelled]]]:
    """The name, the documents and the questions of each of its manuals or files."""
    if not (paths := matching_files(source.glob, data)):
        raise InputError(f"nothing matches {source.glob} in {data}: check --data")
    for path in paths[: source.limit] if source.manuals else paths:
        if source.manuals:
            yield path.name, path / "docs", [*read_rows(path / "questions.jsonl", Labelled)]
        else:
            yield path.name, *read_data_set(path, source)


def encode_documents(
    documents: Path, model: Model, settings: Settings, reporter: Reporter
) -> tuple[Path, Overrides]:
    """Their store, and what it is opened with."""
    fixed = _store_settings(settings)
    folder = cache_folder() / "training" / digest(str(documents.resolve()), fixed, model.digest)
    machine = {"threads": settings.threads, "device": settings.device}
    overrides = Overrides(fixed | machine | {"model": str(model.folder)})
    encode(folder, [documents], overrides, reporter, Options(wait_s=math.inf))  # runs share stores
    return folder, overrides


def document_of(chunk: Chunk, documents: Path) -> str:
    """As the `file` of a passage names it."""
    return chunk.origin.path if documents.is_dir() else str(chunk.line)


def _store_settings(settings: Settings) -> dict[str, object]:
    return {key: getattr(settings, key) for key in STORE_SETTINGS} | {"codec": "int8"}


def _search(
    name: str,
    documents: Path,
    rows: Sequence[Labelled],
    model: Model,
    settings: Settings,
    codec: KVCodec | None,
    reporter: Reporter,
) -> Corpus:
    folder, overrides = encode_documents(documents, model, settings, reporter)
    with Store.reading(folder, reporter.warn) as store:
        with store.transaction():
            placed = [it for file in store.chunks.files() for it in store.chunks.in_file(file.id)]
        chunks = [*{chunk.text_digest: chunk for chunk in placed}.values()]
        numbers = {chunk.text_digest: number for number, chunk in enumerate(chunks)}
        stored = StoredStates(store, chunks, torch_device(settings.device), codec)

        def search() -> bytes:
            searcher, found = Searcher(Session(store, overrides), settings, SILENT, many=True), []
            with reporter.task(f"searching {name}", len(rows), "questions") as advance:
                for row in rows:
                    thread = follow(row.question, row.history, searcher, HITS)
                    hits = thread.hits[:HITS] or searcher.hits(row.question, HITS)
                    found.append([(numbers[hit.chunk.text_digest], hit.score) for hit in hits])
                    advance(1)
            return json.dumps(found).encode()

        turns = [(row.question, *map(repr, row.history)) for row in rows]
        asked = digest(_store_settings(settings), [*numbers], turns, settings.retriever)
        all_hits = json.loads(cached_bytes(f"training/{asked}.json", search))

    prompts = Prompts(model.tokenizer, settings)
    sentences = [sentences_of(chunk, prompts) for chunk in chunks]
    by_document = defaultdict(list)
    for chunk in placed:
        by_document[document_of(chunk, documents)].append(numbers[chunk.text_digest])
    layouts = {key: _Document(own, chunks, sentences) for key, own in by_document.items()}
    questions = (
        _locate_evidence(row, layouts, [it for it in hits if not _is_own(row, chunks[it[0]])])
        for row, hits in zip(rows, all_hits, strict=True)
    )
    usable = [it for it in questions if it and it.hits]
    if lost := len(rows) - len(usable):
        reporter.warn(f"{name}: left out {counted(lost, 'question')} with no hits or lost evidence")
    return Corpus(name, folder, chunks, sentences, stored, usable)


def _is_own(row: Labelled, chunk: Chunk) -> bool:
    """A passage is continued from other passages alone."""
    return bool(row.continuation) and chunk.text in f"{row.question} {row.continuation}"


class _Document:
    """Its chunks as one string without white space, in which evidence is found however it wraps."""

    def __init__(
        self, numbers: Sequence[int], chunks: Sequence[Chunk], sentences: Sequence[Sentences]
    ) -> None:
        self._sentences = sentences
        self.text = "".join(without_spaces(chunks[number].text) for number in numbers)
        places = [
            (number, at)
            for number in numbers
            for at, character in enumerate(chunks[number].text)
            if not character.isspace()
        ]
        self._places = np.array(places, np.int32)

    def sentences(self, start: int, end: int) -> list[Place]:
        return [
            (chunk, number)
            for chunk, first, last in self._parts(start, end)
            for number, (begins, ends) in enumerate(self._sentences[chunk].spans)
            if begins < last and ends > first
        ]

    def tokens(self, start: int, end: int) -> list[int]:
        """As the chunk has them, so that a quotation can give them."""
        chunk, first, last = next(self._parts(start, end))
        own = self._sentences[chunk]
        inside = (own.places[:, 1] > first) & (own.places[:, 0] < last)
        return [own.tokens[at] for at in np.flatnonzero(inside)]

    def _parts(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        chunks, offsets = self._places[start:end].T
        for chunk in dict.fromkeys(chunks.tolist()):
            yield chunk, offsets[chunks == chunk].min(), offsets[chunks == chunk].max() + 1


def _locate_evidence(
    row: Labelled, documents: dict[str, _Document], hits: list[tuple[int, float]]
) -> Question | None:
    """None if its evidence is not in the chunks."""
    evidence: list[Place] = []
    key: list[int] = []
    phrase = (
        "" if row.form == "yes-no" else without_spaces(row.answer or next(iter(row.must), [""])[0])
    )
    for passage in row.passages:
        document, text = documents.get(passage.file), without_spaces(passage.text)
        start = document.text.find(text, passage.start or 0) if document else -1
        if not document or start < 0 or not (own := document.sentences(start, start + len(text))):
            return None
        if phrase and not key and phrase in text:
            first = start + text.index(phrase)
            key = document.tokens(first, first + len(phrase))
            own = document.sentences(first, first + len(phrase))[:1] + own
        evidence += own
    if row.passages and row.form == "span" and not key:
        return None
    return Question(row, [*dict.fromkeys(evidence)], key, hits)


class StoredStates:
    """What a store keeps of each chunk, as tensors.

    In a store of the base model, all heads keep keys and values.
    """

    def __init__(
        self, store: Store, chunks: Sequence[Chunk], device: str, codec: KVCodec | None
    ) -> None:
        """The store is int8. With a `codec`, this holds what would be left after that."""
        keys, self._device = [chunk.state_key for chunk in chunks], device
        with store.transaction():
            stored = {it.key: it.arrays for it in store.shards.map({*keys, PREFIX_KEY})}
        self.prefix = stacked(stored[PREFIX_KEY]).to(device)  # which all heads keep
        self.packed = [codec.decode(codec.encode(stored[k])) if codec else stored[k] for k in keys]

    def keys_and_values(self, chunk: int) -> Tensor:
        """(2, kv heads, tokens, head_dim)"""
        ints, scales = (stacked(self.packed[chunk], it).to(self._device) for it in ("", "_scale"))
        return ints * scales

    def state(self, chunk: int) -> tuple[Tensor, ...]:
        """With the log of its decay."""
        parts = (unpack_part(self.packed[chunk], part)[0] for part in ("ssm", "log_decay"))
        return tuple(torch.from_numpy(part).to(self._device) for part in parts)


def stacked(packed: Packed, suffix: str = "") -> Tensor:
    """Keys and values, (2, heads through all the layers, tokens, head_dim)."""
    return torch.from_numpy(np.stack([packed[part + suffix] for part in KV_PARTS])).flatten(1, 2)
