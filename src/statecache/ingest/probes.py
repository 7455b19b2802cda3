"""What each part of a state is worth, measured with no labels and by forward passes alone.

A probe asks about a chunk in the chunk's own words: those around a gap. Its loss is the KL
divergence of the next tokens' distributions from those that the exact state gives. Losses are
stated as shares of that of the mean state, which knows nothing of the chunk. A hybrid keeps its
keys and values throughout.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from random import Random
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from statecache.arrays import Floats, Tokens, log_softmax
from statecache.codec.calibration import Calibration, Coded
from statecache.codec.packing import pack, viewed
from statecache.codec.survey import TINY, Moments, Survey, allot, expected_loss
from statecache.decode.unmixing import Unmixer, token_masses
from statecache.engine.chunk_encoder import ChunkEncoder
from statecache.model.state import KVCache, Recurrent, State
from statecache.progress import Advance, Reporter

DESCRIBING_CHUNKS = 128  # give the mean and the bases
CHECKING_CHUNKS = 96  # measure what the finished codec loses
LEAST_PROBES = 12  # these, or all the rest of the sample, measure each part's worth
# Each part costs a pass for each probe, so the heads of a large model are measured in bands.
MOST_BANDS, MOST_TAIL_BANDS, MOST_PASSES = 96, 4, 1536
CORRECTIONS = (0.25, 16.0)  # the least and the most
BEFORE_GAP, GAP, AFTER_GAP = 8, 2, 5  # in tokens

States = Recurrent[Floats]


class _Part(NamedTuple):
    """Some heads of a layer, or the conv tails of some layers."""

    field: str
    place: Any
    shares: NDArray[np.float64]  # of its worth, for each of them


class _Probe:
    def __init__(self, encoder: ChunkEncoder, text: str, state: State) -> None:
        assert state.recurrent
        self._engine, self.state, self._attended = (
            encoder.chunk_engine,
            state.recurrent,
            state.attended,
        )
        tokenizer, ridge = encoder.model.tokenizer, encoder.settings.unmix
        ids = tokenizer.encode(text) or encoder.prompts.separator
        at = Random(text).randrange(len(ids))
        around = ids[max(0, at - BEFORE_GAP) : at] + ids[at + GAP :][:AFTER_GAP]
        answer = ids[at : at + GAP]
        self._tokens: Tokens = encoder.prompts.question(tokenizer.decode(around).strip()) + answer
        self._last = min(len(answer) + 1, len(self._tokens))

        self._scores: Callable[[Floats], Floats] = lambda logits: logits
        if ridge:  # then only the chunk's tokens are ever chosen from, by their unmixed scores
            masses = token_masses([ids + encoder.prompts.separator], [1.0])
            unmix = Unmixer(encoder.model.weights.head, masses, ridge)
            self._scores = lambda logits: unmix(logits)[:, [*masses]]
        self._exact = self._logprobs(_copy(self.state))

    def loss(self, stand_in: States) -> float:
        """`stand_in` is overwritten."""
        divergences = np.vecdot(np.exp(self._exact), self._exact - self._logprobs(stand_in))
        return max(0.0, divergences.mean())

    def _logprobs(self, states: States) -> Floats:
        logits = self._engine.stream(State(states, self._attended)).feed(self._tokens, self._last)
        return log_softmax(self._scores(logits).astype(np.float64))


class Surveyor:
    def __init__(self, encoder: ChunkEncoder, texts: Sequence[str]) -> None:
        """`texts` are a store's sample: distinct chunks, in no particular order."""
        self._encoder, self._prefix = encoder, encoder.read_prefix()
        self._describing, rest = texts[:DESCRIBING_CHUNKS], texts[DESCRIBING_CHUNKS:]
        self._checking, self._probing = rest[:CHECKING_CHUNKS], rest[CHECKING_CHUNKS:]

    def survey(self, reporter: Reporter) -> Survey:
        config, tokens = self._encoder.model.config, 0
        moments = Moments(config)
        with reporter.task("calibrating, 1 of 3", len(self._describing), "chunks") as advance:
            for text, state in self._read(self._describing):
                assert state.recurrent
                moments.add(state.recurrent)
                tokens += len(self._encoder.prompts.chunk(text))
                advance(1)
        mean = moments.mean()
        parts = list(_parts(mean.log_decay * np.float32(len(self._describing) / tokens)))
        probing = self._probing[: max(LEAST_PROBES, MOST_PASSES // len(parts))]
        with reporter.task("calibrating, 2 of 3", len(probing), "chunks") as advance:
            losses = np.sum(
                [self._losses(probe, parts, mean, advance) for probe in self._probes(probing)], 0
            )

        worths = {"ssm": np.zeros_like(mean.log_decay), "conv": np.zeros_like(mean.log_decay[:, 0])}
        for part, loss in zip(parts, losses / (np.sum(losses) + TINY), strict=True):
            worths[part.field][part.place] = loss * part.shares
        survey = moments.survey(worths["ssm"], worths["conv"])
        return self._corrected(survey, mean, reporter)

    def _corrected(self, survey: Survey, mean: States, reporter: Reporter) -> Survey:
        """Dropping a head and rounding it do not cost alike, so the worths are held to a trial."""
        settings = self._encoder.settings
        trial = Calibration(survey, allot(survey, settings.codec_tolerance, settings.codec_size))
        lost = whole = 0.0
        with reporter.task("calibrating, 3 of 3", len(self._checking), "chunks") as advance:
            for probe in self._probes(self._checking):
                lost += probe.loss(cast(Coded, pack(State(probe.state), trial)).unpack())
                whole += probe.loss(_copy(mean))
                advance(1)
        # A trial that loses next to nothing measures only rounding, so the correction is bounded.
        factor = np.clip(lost / (whole * expected_loss(survey, trial.bits) + TINY), *CORRECTIONS)
        return survey._replace(worths=survey.worths * np.float32(factor))

    def _losses(
        self, probe: _Probe, parts: Sequence[_Part], mean: States, advance: Advance
    ) -> NDArray[np.float64]:
        """Of putting the mean in the place of each part."""
        losses = np.empty(len(parts))
        for at, (field, place, _) in enumerate(parts):
            lacking = _copy(probe.state)
            getattr(lacking, field)[place] = getattr(mean, field)[place]
            losses[at] = probe.loss(lacking)
        advance(1)
        return losses

    def _probes(self, texts: Sequence[str]) -> Iterator[_Probe]:
        return (_Probe(self._encoder, *pair) for pair in self._read(texts))

    def _read(self, texts: Sequence[str]) -> Iterator[tuple[str, State]]:
        chunks, before = map(self._encoder.prompts.chunk, texts), self._prefix.attended
        readings = self._encoder.chunk_engine.encode(chunks, self._prefix, "fp32")
        for text, reading in zip(texts, readings, strict=True):
            states, own = viewed(reading.packed)
            yield (
                text,
                State(states, KVCache(before.runs + own.runs, before.position + own.tokens)),
            )


def _parts(rates: Floats) -> Iterator[_Part]:
    """`rates`, (layers, heads), are log decays per token. Heads that forget alike share a band."""
    layers, heads = rates.shape
    count = min(heads, max(2, MOST_BANDS // layers))
    for layer, band in product(range(layers), range(count)):
        members = np.array_split(np.argsort(rates[layer]), count)[band]
        remembered = np.exp(log_softmax(BEFORE_GAP * rates[layer, members].astype(np.float64)))
        yield _Part("ssm", (layer, members), remembered)
    for members in np.array_split(np.arange(layers), min(layers, MOST_TAIL_BANDS)):
        yield _Part("conv", members, np.full(len(members), 1 / len(members)))


def _copy(state: States) -> States:
    return Recurrent(*(part.copy() for part in state))
