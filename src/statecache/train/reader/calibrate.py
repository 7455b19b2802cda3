"""Fitting a reader's confidence on manuals that it was not trained on, as `query` answers them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from statecache.decode.answer_extractor import Proposal
from statecache.decode.confidence import PRIOR_WEIGHTS, Evidence
from statecache.decode.pointing import FAIR_CHECK
from statecache.eval.metrics import f1, first_word, has_phrases
from statecache.model.reader import read_reader, write_description
from statecache.progress import SILENT, Reporter
from statecache.query.query import Answerer
from statecache.session import Session
from statecache.settings import Settings
from statecache.settings.overrides import Overrides
from statecache.store.store import Store
from statecache.train.reader.corpus import Corpus, Question

SAME_SPAN_F1 = 0.65  # a label often has a word more than an answer needs
RIDGE = 2.0
NEWTON_STEPS = 25
MIN_CHECK_GAIN = 0.01  # nats. Checking a passage doubles the time that an answer takes


def calibrate(
    held_out: Sequence[Corpus], settings: Settings, reporter: Reporter, folder: Path
) -> None:
    """The model in `folder` shares its memory with the one that made the corpora's stores."""
    judged: dict[str, list[tuple[Evidence, bool]]] = {}
    overrides = Overrides(
        {"model": str(folder), "threads": settings.threads, "device": settings.device}
    )
    for corpus in held_out:
        asked = corpus.questions
        with (
            Store.reading(corpus.store, reporter.warn) as store,
            reporter.task(f"calibrating on {corpus.name}", len(asked), "questions") as advance,
        ):
            answerer = Answerer(Session(store, overrides), SILENT, many=True)
            for question in asked:
                for it in answerer.proposals(question.row.question, question.row.history):
                    verdict = it.evidence, is_right(corpus, question, it)
                    judged.setdefault(it.form, []).append(verdict)
                advance(1)
    reader = read_reader(folder)
    assert reader
    confidence = {form: fit(*zip(*own, strict=True)) for form, own in judged.items()}
    if "passage" in judged:
        confidence["passage"] = fit_passage(*zip(*judged["passage"], strict=True))
    write_description(folder, replace(reader.description, confidence=confidence))


def is_right(corpus: Corpus, question: Question, proposal: Proposal) -> bool:
    """A yes or a no that rests on another passage is only a lucky guess."""
    row, (start, end) = question.row, proposal.place
    quoted = proposal.candidate.selected.hit.chunk.text_digest
    spans = (
        corpus.sentences[chunk].spans[number]
        for chunk, number in question.evidence
        if corpus.chunks[chunk].text_digest == quoted
    )
    has_evidence = any(first < end and last > start for first, last in spans)
    if row.form == "yes-no":
        return has_evidence and first_word(proposal.text) == row.answer
    if proposal.form == "span" and row.answer and f1(proposal.text, [row.answer]) >= SAME_SPAN_F1:
        return True
    must = row.must or ([[row.answer]] if row.answer else [])
    return has_phrases(proposal.text, must) if must else has_evidence


def fit_passage(evidence: Sequence[Evidence], are_right: Sequence[bool]) -> dict[str, float]:
    """A check that tells too little gets no weight, and is then not made."""

    def loss(weights: dict[str, float]) -> float:
        odds = np.array([each.log_odds(weights) for each in evidence])
        return float(np.logaddexp(0, np.where(are_right, -odds, odds)).mean())

    unchecked = [each._replace(**dict.fromkeys(FAIR_CHECK, 0.0)) for each in evidence]
    with_check, without = fit(evidence, are_right), fit(unchecked, are_right)
    return with_check if loss(with_check) + MIN_CHECK_GAIN < loss(without) else without


def fit(evidence: Sequence[Evidence], are_right: Sequence[bool]) -> dict[str, float]:
    """A logistic regression, by Newton's method."""
    x = np.column_stack([np.ones(len(evidence)), np.array(evidence)])
    ridge = np.diag([0.1] + [RIDGE] * len(Evidence._fields))
    prior = np.array([0.0, *(PRIOR_WEIGHTS.get(name, 0.0) for name in Evidence._fields)])
    weights = np.zeros_like(prior)
    for _ in range(NEWTON_STEPS):
        p = (1 + np.tanh(x @ weights / 2)) / 2
        curvature = x.T * (p * (1 - p)) @ x + ridge
        weights -= np.linalg.solve(curvature, x.T @ (p - are_right) + ridge @ (weights - prior))
    return dict(zip(("bias", *Evidence._fields), weights.round(4).tolist(), strict=True))
