"""The one runner: load every row's examples, then measure the rows that share a store together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import msgspec

from statecache.engine.plan import plan_engine
from statecache.errors import InputError
from statecache.eval.examiner import Examiner
from statecache.eval.plan import OF_RETRIEVAL, Plan, Variant
from statecache.eval.results import (
    VERDICTS,
    Calibration,
    Estimate,
    Evaluation,
    OfKind,
    Outcome,
    Row,
)
from statecache.eval.stores import MeteredLoader, Shelf, scratch_shelf, users_shelf
from statecache.eval.tasks.task import Draw, Exam, RetrievalTask, Task
from statecache.progress import Reporter
from statecache.query.select import Selector
from statecache.session import Session
from statecache.settings import NO_EMBEDDER, RUN_SETTINGS
from statecache.store.config import OF_CODEC, OF_READING

# Rows that agree in these, and in their documents, share a store, an engine and a cache of states.
_SHARED = (
    *("model", "embedder", *OF_CODEC, *OF_READING),
    *("threads", "device", "backend", "precision"),
)
_MEANS = ("chance", "recall", "recall_at_5", "gold_weight")
_COSTS = ("chunks", "tokens_read", "compose_ms", "latency_ms")


class _Measured(NamedTuple):
    settings: dict[str, Any]
    outcomes: list[Outcome]
    encoded_tokens_per_s: float | None
    bytes_per_state: int
    state_bytes: int
    index_bytes: int


@dataclass(frozen=True, kw_only=True)
class Runner:
    plan: Plan
    data: Path
    store: Path  # the user's, which only the task `own` reads
    limit: int | None
    seed: int
    cache_bytes: int
    reporter: Reporter

    def run(self) -> tuple[Evaluation, list[list[Outcome]]]:
        """The table, and each row's outcomes."""
        variants = self.plan.variants
        tasks = {repr(variant.task): variant.task for variant in variants}
        loaded = {name: self._load(task) for name, task in tasks.items()}
        exams = [loaded[repr(variant.task)] for variant in variants]
        groups = defaultdict(list)
        for at, (variant, exam) in enumerate(zip(variants, exams, strict=True)):
            groups[_documents(exam), tuple(map(variant.settings.get, _SHARED))].append(at)

        by_place: dict[int, _Measured] = {}
        for (documents, _), places in groups.items():
            first = variants[places[0]]
            with (
                users_shelf(self.store, self.reporter)
                if first.task.asks_users_store
                else scratch_shelf(documents, first.overrides(self.plan.standing), self.reporter)
            ) as shelf:
                by_place |= self._measure(shelf, {at: exams[at] for at in places})

        measured = [by_place[at] for at in range(len(variants))]
        rows = [_summarise(each, measured[0]) for each in measured]
        table = Evaluation(self.plan.task, str(self.data), self.seed, self._varied(rows), rows)
        return table, [each.outcomes for each in measured]

    def _load(self, task: Task) -> Exam:
        exam = task.load(self.data, Draw(self.seed, self.limit))
        if not exam.examples:
            raise InputError(f"{self.data} holds no example for {self.plan.task}: check --data")
        if exam.note:
            self.reporter.note(exam.note)
        return exam

    def _measure(self, shelf: Shelf, exams: dict[int, Exam]) -> Iterator[tuple[int, _Measured]]:
        """`exams` are by their row's place in the plan."""
        variants, store = self.plan.variants, shelf.store
        standing = {**self.plan.standing, "keep_states": self.cache_bytes}
        sessions = {at: Session(store, variants[at].overrides(standing)) for at in exams}
        first = next(iter(sessions.values()))
        pooled = {text for exam in exams.values() for each in exam.examples for text in each.pool}
        if cut := sum(len(shelf.texts([text])) > 1 for text in pooled):
            self.reporter.warn(f"{cut:,} of the documents are too long for one chunk, and are cut")
        states = MeteredLoader(store, first.encoder)
        for session in sessions.values():
            session.encoder.engine = first.encoder.engine  # a GPU has room for only one
            Selector(session, states, self.reporter, many=True)  # a missing weigher shows at once

        outcomes: dict[int, list[Outcome]] = {}
        for at, exam in exams.items():
            examiner = Examiner(variants[at], sessions[at], shelf, states, self.seed)
            title, outcomes[at] = f"row {at + 1} of {len(variants)}", []
            with self.reporter.task(title, len(exam.examples), "examples") as advance:
                for example in exam.examples:
                    outcomes[at].append(examiner.examine(example))
                    advance(1)

        with store.transaction():
            count, tokens = store.shards.count_keys(), store.shards.count_tokens()
            size = store.state_size()
        rate = states.tokens / states.seconds if states.tokens else None
        sizes = size.of(1, tokens // (count or 1)), size.of(count, tokens), store.disk_bytes()[0]
        for at, session in sessions.items():
            yield at, _Measured(_settings(variants[at], session), outcomes[at], rate, *sizes)

    def _varied(self, rows: Sequence[Row]) -> list[str]:
        """Of what the plan sets: other settings differ between rows only as their models do."""
        named = (
            name for v in self.plan.variants for name in (*v.settings, *v.task.__struct_fields__)
        )
        return [name for name in dict.fromkeys(named) if len({r.settings[name] for r in rows}) > 1]


def _documents(exam: Exam) -> tuple[str, ...]:
    """Sorted, so that rows which only arrange them differently share a store."""
    return tuple(sorted({*exam.corpus, *chain(*(example.pool for example in exam.examples))}))


def _settings(variant: Variant, session: Session) -> dict[str, Any]:
    """As they came out, whoever chose them."""
    store_config, task = session.config, variant.task
    every = msgspec.structs.asdict(session.encoder.settings)
    settings = {name: value for name, value in every.items() if name not in RUN_SETTINGS} | {
        "model": store_config.model.name,
        "embedder": store_config.embedder.name if store_config.embedder else NO_EMBEDDER,
        "backend": session.encoder.engine.backend,
        "precision": plan_engine(session.encoder.settings, session.encoder.model.config).precision,
    }
    settings |= {
        name: variant.settings[name] for name in ("model", "k") if name in variant.settings
    }
    if not isinstance(task, RetrievalTask):
        settings |= dict.fromkeys(OF_RETRIEVAL)
    return settings | msgspec.structs.asdict(task)


def _summarise(measured: _Measured, first: _Measured) -> Row:
    outcomes = measured.outcomes
    scores = _scores(outcomes)
    main = next(iter(scores))
    difference = None
    if measured is not first and _questions(measured) == _questions(first):
        pairs = zip(scores[main], _scores(first.outcomes)[main], strict=True)
        difference = Estimate.of([ours - theirs for ours, theirs in pairs])
    return Row(
        settings=measured.settings,
        examples=len(outcomes),
        unanswerable=len(scores.get("declined_unanswerable", ())),
        scores={name: Estimate.of(values) for name, values in scores.items()},
        difference=difference,
        encoded_tokens_per_s=measured.encoded_tokens_per_s,
        bytes_per_state=measured.bytes_per_state,
        state_bytes=measured.state_bytes,
        index_bytes=measured.index_bytes,
        calibration=_calibration(outcomes),
        kinds=_by_kind(outcomes) or None,
        **{name: _mean(outcomes, name) for name in (*_MEANS, *_COSTS)},
    )


def _scores(outcomes: Sequence[Outcome]) -> dict[str, list[float]]:
    """Each score's values, over the examples that have it. The main one is first."""
    names = dict.fromkeys(name for each in outcomes for name in each.scores)
    if "wrong" in names:
        names = dict.fromkeys(name for name in VERDICTS if name in names) | names
    return {name: [o.scores[name] for o in outcomes if name in o.scores] for name in names}


def _mean(outcomes: Sequence[Outcome], field: str) -> Any:
    known = [value for each in outcomes if (value := getattr(each, field)) is not None]
    return fmean(known) if known else None


def _calibration(outcomes: Sequence[Outcome]) -> Calibration | None:
    """A declined question has no answer to judge."""
    judged = [(o.confidence, o.main_score) for o in outcomes if not o.is_declined]
    pairs = [(confidence, score) for confidence, score in judged if confidence is not None]
    return Calibration.of(*zip(*pairs, strict=True)) if pairs else None


def _by_kind(outcomes: Sequence[Outcome]) -> dict[str, OfKind]:
    groups = defaultdict(list)
    for each in outcomes:
        if each.kind:
            groups[each.kind].append(each)
    return {
        kind: OfKind(
            len(group),
            {name: fmean(values) for name, values in _scores(group).items()},
            _mean(group, "recall"),
            _mean(group, "recall_at_5"),
        )
        for kind, group in sorted(groups.items())
    }


def _questions(measured: _Measured) -> list[str]:
    return [outcome.question for outcome in measured.outcomes]
