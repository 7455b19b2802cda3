"""Which chunks a question is answered from, and how much each counts.

A learned weighting takes two stages: many candidates are weighed by their summaries, and only the
best k have their states loaded.
"""

from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import compress

import numpy as np

from statecache.answer import Turn
from statecache.arrays import Floats
from statecache.compose import relevance
from statecache.compose.methods import method_named
from statecache.errors import InputError, ModelError
from statecache.model.weigher import WEIGHER_FILE, read_weigher
from statecache.progress import Reporter
from statecache.query.follow_up import Thread, follow
from statecache.query.memory import Memory
from statecache.query.routing import pooled_embeddings, question_summary
from statecache.query.search import Searcher
from statecache.query.states import Misses, StateLoader
from statecache.query.wording import only_tells
from statecache.retrieve.hybrid import Hit, Selected
from statecache.session import Session
from statecache.settings import TEXT_METHODS

LEARNED = ("static", "router")


class Selector:
    def __init__(
        self, session: Session, states: StateLoader, reporter: Reporter, many: bool
    ) -> None:
        """`many` says that many questions will come."""
        self._session, self._states, self._reporter, self._many = session, states, reporter, many
        self._encoder, self._settings = session.encoder, session.encoder.settings
        is_pooled = method_named(self._settings.compose).pool is not None
        self._kind = "uniform" if is_pooled else self._settings.weighting
        self._wanted = self._settings.k
        if self._kind in LEARNED:
            self._wanted = max(self._wanted, self._settings.candidates)
            model = self._encoder.model
            self._weigher = read_weigher(model.folder, model.config.d_model)
            if getattr(self._weigher, self._kind) is None:
                raise ModelError(
                    f"{model.name} has no {self._kind} weigher in {WEIGHER_FILE}: "
                    "add one with `statecache train`, or use --weighting retriever"
                )

    @cached_property
    def searcher(self) -> Searcher:
        return Searcher(self._session, self._settings, self._reporter, many=self._many)

    @cached_property
    def _memory(self) -> Memory:
        return Memory(self._session, self._many)

    def follow(self, question: str, history: Sequence[Turn]) -> Thread:
        return follow(question, history, self.searcher if history else None, self._wanted)

    def retrieve(self, thread: Thread, misses: Misses, but: Collection[str] = ()) -> list[Selected]:
        """The top k chunks and any turns that matter, the most relevant last.

        Texts whose digest is in `but` are skipped.
        """
        wanted = self._wanted
        # Neither a statement nor a question that follows others need match anything by itself.
        quiet = bool(thread.history) or only_tells(thread.question)
        found = thread.hits or self.searcher.hits(thread.question, wanted + len(but), quiet=quiet)
        hits = self._usable([hit for hit in found if hit.chunk.text_digest not in but][:wanted])
        logits = self._logits(thread.in_full, hits, misses)
        best = np.argsort(-logits, kind="stable")[: self._settings.k][::-1]
        selected = _with_relevance([hits[at] for at in best], logits[best])
        selected = self._memory.join(thread.question, thread.history, selected)
        if quiet and not (found or selected):
            self.searcher.warn_of_no_hits()
        return selected

    def weigh(self, question: str, hits: Sequence[Hit], misses: Misses) -> list[Selected]:
        """Weight the given chunks, and keep their order."""
        return _with_relevance(hits, self._logits(question, hits, misses))

    def named(self, chunk_ids: Sequence[str]) -> list[Selected]:
        """The chunks with these ids, in this order and equally relevant."""
        with self._session.store.transaction():
            hits = [*map(self._hit, chunk_ids)]
        hits = self._usable(hits)
        return _with_relevance(hits, np.zeros(len(hits), np.float32))

    def _usable(self, hits: list[Hit]) -> list[Hit]:
        if self._settings.compose in TEXT_METHODS:
            return hits
        policy = self._settings.on_miss
        return list(compress(hits, self._states.usable([hit.chunk for hit in hits], policy)))

    def _hit(self, chunk_id: str) -> Hit:
        chunk = self._session.store.chunks.by_id(chunk_id) if chunk_id.isascii() else None
        if chunk is None:
            raise InputError(f"the store has no chunk {chunk_id}: `statecache search` shows ids")
        return Hit(chunk)

    def _logits(self, question: str, hits: Sequence[Hit], misses: Misses) -> Floats:
        if self._kind == "uniform" or not hits:
            return np.zeros(len(hits), np.float32)
        if self._kind == "retriever":
            return self._settings.gamma * np.array([hit.score or 0.0 for hit in hits])
        summaries = self._states.summaries([hit.chunk for hit in hits], misses)
        if self._kind == "static":
            return relevance.static_logits(self._weigher.static, summaries)
        assert self._weigher.router
        asked, tokens = question_summary(self._encoder, self._states.prefix(misses), question)
        misses.tokens_read += tokens
        logits = relevance.router_logits(self._weigher.router, summaries, asked)
        if self._weigher.lexical:
            texts = [question, *(hit.chunk.full_text for hit in hits)]
            pooled = pooled_embeddings(self._encoder.model, texts)
            logits += relevance.router_logits(self._weigher.lexical, pooled[1:], pooled[0])
        return logits


def _with_relevance(hits: Sequence[Hit], logits: Floats) -> list[Selected]:
    shares = relevance.from_logits(logits).tolist() if hits else []
    return [Selected(*pair) for pair in zip(hits, shares, strict=True)]
