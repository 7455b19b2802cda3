"""Fitting a router and a static weigher to a frozen model, in closed form.

All summaries point nearly the same way, and what tells texts apart lies in directions of small
variance, which gradient descent is slow to find. So both sides are whitened, and then aligned by
canonical correlation analysis (CCA). Only the temperatures are fitted by descent.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from statecache.arrays import Floats
from statecache.compose.relevance import static_logits, unit
from statecache.engine.chunk_encoder import ChunkEncoder
from statecache.errors import InputError
from statecache.files import copy_file
from statecache.model.folder import Model, find_model
from statecache.model.weigher import KEY_WIDTH, WEIGHER_FILE, Router, Weigher, write_weigher
from statecache.query.routing import pooled_embeddings, question_summary
from statecache.settings import Settings
from statecache.settings.overrides import Overrides
from statecache.store.chunks import Chunk
from statecache.store.store import Store
from statecache.train.model import MAX_GAMMA
from statecache.train.reader.corpus import document_of, encode_documents, read_source
from statecache.train.reader.labelled import Labelled, without_spaces
from statecache.train.recipe import RouterRecipe
from statecache.train.task import TrainingArguments, Validation

SHRINKAGE = 0.05  # of the mean variance, added to every direction's before whitening
IDENTITY_PRIOR = 0.5  # added to the correlations: a question tends to resemble its chunk
HELD_OUT_EVERY = 5  # the questions on one chunk in so many fit the temperatures alone
OPENING_CHARS = 40  # by which evidence is found, as the rest may lie in the next chunk
MIN_GAMMA = 0.01  # of a useless term; further training takes its logarithm


class Features(NamedTuple):
    """Each is (texts, d_model)."""

    summaries: Floats
    embeddings: Floats


class Corpus(NamedTuple):
    chunks: Features
    questions: Features
    gold: np.ndarray  # the number of each question's chunk

    def only(self, kept: np.ndarray) -> "Corpus":
        return Corpus(self.chunks, Features(*(it[kept] for it in self.questions)), self.gold[kept])


def train_router(recipe: RouterRecipe, args: TrainingArguments, folder: Path) -> Validation:
    """Write a copy of the model with its new weigher, and score that among all of a corpus."""
    model = find_model(recipe.model)
    machine = {"threads": args.threads, "device": args.device}
    settings = Overrides().resolve(recipe.settings, model.settings, machine)
    weigher, validation = fit_weigher([*_corpora(recipe, args, model, settings)])
    for name, path in model.files(with_base=False).items():
        if name != WEIGHER_FILE:
            copy_file(path, folder / name)
    write_weigher(folder, weigher)
    return validation


def fit_weigher(corpora: Sequence[Corpus]) -> tuple[Weigher, Validation]:
    fitted = [it.only(it.gold % HELD_OUT_EVERY != 0) for it in corpora]
    held_out = [it.only(it.gold % HELD_OUT_EVERY == 0) for it in corpora]
    if not all(sum(len(it.gold) for it in part) for part in (fitted, held_out)):
        raise InputError("the sources have questions on too few chunks: add more, or check --data")

    golds = _joined([Features(*(part[it.gold] for part in it.chunks)) for it in fitted])
    questions = _joined([it.questions for it in fitted])
    router = canonical_router(golds.summaries, questions.summaries, KEY_WIDTH)
    lexical = canonical_router(golds.embeddings, questions.embeddings, golds.embeddings.shape[1])
    # Fisher's discriminant, between the chunks that are asked about and all of them.
    every = _joined([it.chunks for it in corpora]).summaries
    whitening = _whitening(every)
    static = whitening @ whitening @ (golds.summaries.mean(0) - every.mean(0))

    def cosines(corpus: Corpus) -> Iterator[Floats]:
        for term, keys, asked in zip((router, lexical), *corpus[:2], strict=True):
            yield unit(asked @ term.question.T) @ unit(keys @ term.chunk.T).T

    gold = [it.gold for it in held_out]
    (gamma, lexical_gamma), validation = _temperatures([[*cosines(it)] for it in held_out], gold)
    priors = [
        [np.tile(static_logits(static, it.chunks.summaries), (len(it.gold), 1))] for it in held_out
    ]
    [scale], _ = _temperatures(priors, gold)
    weigher = Weigher(
        router._replace(gamma=gamma), scale * static, lexical._replace(gamma=lexical_gamma)
    )
    return weigher, validation


def canonical_router(chunks: Floats, questions: Floats, width: int) -> Router[Floats]:
    """From pairs of unit vectors, to projections onto the directions in which they agree most."""
    whitenings = _whitening(chunks), _whitening(questions)
    correlations = (chunks @ whitenings[0]).T @ (questions @ whitenings[1]) / len(chunks)
    correlations += IDENTITY_PRIOR * np.eye(len(correlations))
    left, strengths, right = np.linalg.svd(correlations)
    best = np.eye(width, len(strengths)) * np.sqrt(strengths)
    chunk, question = best @ left.T @ whitenings[0], best @ right @ whitenings[1]
    return Router(chunk.astype(np.float32), question.astype(np.float32), np.ones((), np.float32))


def _whitening(vectors: Floats) -> Floats:
    """It is symmetric (ZCA), so both sides keep one basis. It shrinks their mean away too."""
    variances, axes = np.linalg.eigh(vectors.T @ vectors / len(vectors))
    whitening: Floats = axes / np.sqrt(variances + SHRINKAGE * variances.mean()) @ axes.T
    return whitening


def _temperatures(
    scores: Sequence[Sequence[Floats]], gold: Sequence[np.ndarray]
) -> tuple[Floats, Validation]:
    """The factor of each term that makes the gold chunks likeliest.

    Each corpus has the `scores` of each term, (questions, chunks).
    """
    stacked = [torch.from_numpy(np.stack(terms, -1)) for terms in scores]
    labels = [*map(torch.from_numpy, gold)]
    gammas = torch.zeros(len(scores[0]), requires_grad=True)
    optimiser = torch.optim.LBFGS([gammas], max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        pairs = zip(stacked, labels, strict=True)
        each = [F.cross_entropy(terms @ gammas, at, reduction="none") for terms, at in pairs]
        (mean := torch.cat(each).mean()).backward()
        return mean

    optimiser.step(loss)
    gammas.data.clamp_(MIN_GAMMA, MAX_GAMMA)
    is_first = torch.cat([(terms @ gammas).argmax(1) for terms in stacked]) == torch.cat(labels)
    return gammas.numpy(force=True), Validation(0, loss().item(), is_first.float().mean().item())


def _joined(parts: Sequence[Features]) -> Features:
    return Features(*(unit(np.concatenate(it)) for it in zip(*parts, strict=True)))


def _corpora(
    recipe: RouterRecipe, args: TrainingArguments, model: Model, settings: Settings
) -> Iterator[Corpus]:
    encoder, reporter = ChunkEncoder(model, settings), args.reporter
    prefix, rng = encoder.read_prefix(), Random(recipe.seed)
    for source in recipe.sources:
        for name, documents, rows in read_source(source.as_readers(), args.data):
            if name in recipe.held_out:
                continue
            folder, _ = encode_documents(documents, model, settings, reporter)
            with Store.reading(folder, reporter.warn) as store, store.transaction():
                placed = chain(*(store.chunks.in_file(file.id) for file in store.chunks.files()))
                chunks = [chunk for chunk in placed if chunk.cached]  # a store's size is limited
                stored = store.shards.summaries({chunk.state_key for chunk in chunks})
            pairs = [*_with_gold(rows, chunks, documents)]
            if not (pairs := rng.sample(pairs, min(len(pairs), source.questions))):
                continue
            summaries = np.stack([np.frombuffer(stored[it.state_key], np.float32) for it in chunks])
            questions, gold = zip(*pairs, strict=True)
            asked = []
            with reporter.task(f"reading {name}", len(questions), "questions") as advance:
                for question in questions:
                    asked.append(question_summary(encoder, prefix, question)[0])
                    advance(1)
            yield Corpus(
                Features(summaries, pooled_embeddings(model, [it.full_text for it in chunks])),
                Features(np.stack(asked), pooled_embeddings(model, questions)),
                np.array(gold),
            )


def _with_gold(
    rows: Sequence[Labelled], chunks: Sequence[Chunk], documents: Path
) -> Iterator[tuple[str, int]]:
    """The questions that stand alone, each with the chunk in which its evidence begins."""
    by_document = defaultdict(list)
    for number, chunk in enumerate(chunks):
        by_document[document_of(chunk, documents)].append((number, without_spaces(chunk.text)))
    for row in rows:
        if row.passages and not row.history:
            opening = without_spaces(row.passages[0].text)[:OPENING_CHARS]
            holders = [at for at, text in by_document[row.passages[0].file] if opening in text]
            if len(holders) == 1:
                yield row.question, holders[0]
