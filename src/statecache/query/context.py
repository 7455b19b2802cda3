"""A question's context: a composed state, followed by any chunks that are read as text."""

from collections.abc import Sequence
from itertools import chain, takewhile
from math import log

import numpy as np

from statecache.answer import Attribution
from statecache.arrays import Tokens, log_softmax
from statecache.codec.packing import unpacked
from statecache.compose.methods import method_named
from statecache.compose.mixing import Composed, add_up, compose, normalise_states
from statecache.compose.sets import weigh_latest
from statecache.engine.chunk_encoder import ChunkEncoder
from statecache.engine.interface import Stream
from statecache.model.state import KVCache, State, require_room, zero_state
from statecache.query.memory import is_turn
from statecache.query.states import Misses, StateLoader
from statecache.retrieve.hybrid import Selected
from statecache.settings import TEXT_METHODS
from statecache.store.shards import PREFIX_KEY


class Context:
    """Loads the states for one question, and counts the tokens that come from cache or are read."""

    def __init__(
        self,
        encoder: ChunkEncoder,
        states: StateLoader,
        selected: Sequence[Selected],
        misses: Misses,
        *,
        on_host: bool = False,
    ) -> None:
        """`selected` are in composition order, usually the most relevant last.

        `state` needs the chunks' states `on_host`.
        """
        self._encoder, self._selected = encoder, selected
        self._method, normalise = encoder.settings.compose, encoder.settings.normalise
        as_text = len(selected) if self._method in TEXT_METHODS else encoder.settings.reread
        composed = [each.hit.chunk for each in selected[: max(0, len(selected) - as_text)]]

        in_chunks = sum(each.hit.chunk.tokens for each in selected if self._method != "none")
        self.tokens = len(encoder.prompts.prefix) + in_chunks
        require_room(encoder.model.config, self.tokens, "lower -k")  # before anything is loaded
        self._prefix = states.prefix(misses)
        on_host = on_host or normalise or method_named(self._method).needs_host
        self._states = states.packed(composed, misses, on_host=on_host)
        # A turn always counts as cached, or the counts would tell of other clients' turns.
        for turn in filter(is_turn, composed):
            if turn.state_key in misses.keys:
                misses.keys.remove(turn.state_key)
                misses.tokens_read -= turn.tokens
        if normalise:
            self._states = normalise_states(self._states)

        cached = [(PREFIX_KEY, len(encoder.prompts.prefix))]
        cached += [(chunk.state_key, chunk.tokens) for chunk in composed]
        self.reused_tokens = sum(tokens for key, tokens in cached if key not in misses.keys)
        text = sum(each.hit.chunk.tokens for each in selected[len(composed) :])
        passes = {"none": 0, "piconcat-r": len(selected)}.get(self._method, 1)
        self.read_tokens = misses.tokens_read + passes * text

    def chunk_tokens(self, only: Sequence[int] | None = None) -> list[list[int]]:
        chosen = self._selected if only is None else [self._selected[at] for at in only]
        texts = [each.hit.chunk.full_text for each in chosen if self._method != "none"]
        return [self._encoder.prompts.chunk(text) for text in texts]

    def open(self, only: Sequence[int] | None = None) -> tuple[Stream, list[int]]:
        """A stream, and the tokens to feed it before the question. `only` names some chunks."""
        only = range(len(self._selected)) if only is None else only
        start, as_text = self._start(only)
        engine = self._encoder.engine
        if as_text and self._encoder.model.reader:  # its adapter is for questions and answers alone
            [start], as_text = engine.read([as_text], [add_up(start)]), []
            start = start._replace(attended=self._weighted(start.attended, only))
        return engine.stream(start), as_text

    def state(self) -> State:
        """The state after all the chunks, as a float32 copy."""
        start, as_text = self._start(range(len(self._selected)))
        state = add_up(start, self._encoder.settings.threads)
        return unpacked(self._encoder.engine.read([as_text], [state])[0] if as_text else state)

    def log_likelihood(
        self, prompt: Tokens, continuation: Tokens, only: Sequence[int] | None = None
    ) -> float:
        """Of `continuation` after the context and `prompt`. Neither may be empty."""
        stream, as_text = self.open(only)
        return _log_likelihood(stream, [*as_text, *prompt], continuation)

    def log_likelihoods(self, options: Sequence[tuple[Tokens, Tokens]]) -> list[float]:
        """Of each (prompt, continuation). The context, and what the prompts share, is read once."""
        stream, as_text = self.open()
        columns = zip(*(prompt[:-1] for prompt, _ in options), strict=False)
        shared = [tokens[0] for tokens in takewhile(lambda it: len({*it}) == 1, columns)]
        if as_text or shared:
            stream.feed([*as_text, *shared], last=0)
        return [
            _log_likelihood(stream.fork(), prompt[len(shared) :], continuation)
            for prompt, continuation in options
        ]

    def _start(self, only: Sequence[int]) -> tuple[State | Composed, list[int]]:
        composed = [at for at in only if at < len(self._states)]
        as_text = self.chunk_tokens([at for at in only if at >= len(self._states)])
        if self._method == "piconcat-r" and as_text:
            return self._mean_over_rotations(as_text), []
        return self._compose(composed), list(chain(*as_text))

    def _weighted(self, attended: KVCache, only: Sequence[int]) -> KVCache:
        """A reader is trained to lean on relevance, so all chunks keep theirs, read or composed."""
        best = max(self._selected[at].relevance for at in only)
        strength = {at: self._selected[at].relevance / best for at in only}
        read = [at for at in only if at >= len(self._states)]
        if composed := [strength[at] for at in only if at not in read]:
            # These were joined as if the best of them were the best of all.
            runs, joined = [*attended.runs], slice(len(self._prefix.attended.runs), -1)
            runs[joined] = (it._replace(bias=it.bias + log(max(composed))) for it in runs[joined])
            attended = attended._replace(runs=tuple(runs))
        lengths = [*map(len, self.chunk_tokens(read))]
        return weigh_latest(attended, lengths, [strength[at] for at in read])

    def _compose(self, composed: Sequence[int]) -> State | Composed:
        prefix = self._prefix if self._encoder.prompts.prefix else None
        if not composed:
            return prefix or zero_state(self._encoder.model.config)
        chosen = [self._selected[at] for at in composed]
        relevance = np.array([each.relevance for each in chosen], np.float32)
        # A normalised state is no longer the one that its key names.
        keys = [] if self._encoder.settings.normalise else [e.hit.chunk.state_key for e in chosen]
        states = [self._states[at] for at in composed]
        return compose(self._method, states, relevance, prefix, keys)

    def _mean_over_rotations(self, chunks: Sequence[Tokens]) -> State:
        """`piconcat-r`, the slow oracle that `picaso-r` approximates.

        A reader's keys and values cannot be averaged, and are those of the chunks' own order.
        """
        mean, share = zero_state(self._encoder.model.config), np.float32(1 / len(chunks))
        for turn in range(len(chunks)):
            tokens = list(chain(*chunks[turn:], *chunks[:turn]))
            [state] = self._encoder.engine.read([tokens], [self._prefix])
            for total, part in zip(mean.recurrent or (), state.recurrent or (), strict=True):
                total += share * part
            if turn == 0:
                mean = mean._replace(attended=state.attended)
        return mean


def _log_likelihood(stream: Stream, prompt: Tokens, continuation: Tokens) -> float:
    logits = stream.feed([*prompt, *continuation[:-1]], len(continuation))
    return float(log_softmax(logits)[np.arange(len(continuation)), continuation].sum())


def attribute_answer(
    context: Context, chunks: int, prompt: Tokens, answer: Tokens
) -> list[Attribution | None]:
    """For each chunk, in composition order. All are None for an empty answer."""
    if not answer:
        return [None] * chunks

    def given(only: list[int]) -> float:
        return context.log_likelihood(prompt, answer, only)

    places = range(chunks)
    with_none, with_all = given([]), given(list(places))
    return [
        Attribution(
            leave_one_in=given([at]) - with_none,
            leave_one_out=with_all - given([other for other in places if other != at]),
        )
        for at in places
    ]
