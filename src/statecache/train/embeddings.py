"""A new model's embeddings, which know from the start which words are alike, and their shapes."""

import re
from collections.abc import Sequence

import numpy as np
from safetensors import safe_open

from statecache import hub
from statecache.arrays import Floats
from statecache.errors import UsageError
from statecache.model.tokenizer import TOKENIZER_FILE, Prompts, Tokenizer
from statecache.model.weights import SINGLE_FILE
from statecache.train.circuit import LOOKAHEAD
from statecache.train.lanes import CONSTANT, OPENING, RARITY, Lanes, width

NOISE = 0.5  # of a meaning's norm; tells apart words that are alike
FEATURE_SIZE = 4.0  # against a meaning's entries, which are of unit size
COMMON = 1e-3  # the share of a text that a token of middling rarity makes up
# A question word; a capital; all capitals; the rest of a word; a number; punctuation.
SHAPES = (
    r"(?i) ?(wh(at|ich|o|om|ose|en|ere|y)|how)",
    r" ?[A-Z].*",
    r" ?[A-Z]{2,}",
    r"\w+",
    r" ?\d+",
    r"\W+",
)


def initial_embeddings(
    tokenizer: Tokenizer,
    sample: Sequence[str],
    donor: str | None,
    rows: int,
    lanes: Lanes,
    rng: np.random.Generator,
) -> Floats:
    """Tokens that differ only in case differ only in their shapes. `sample` is ordinary text."""
    size = width(lanes.meaning)
    texts = [tokenizer.decode([token]) for token in range(tokenizer.size)]
    _, words = np.unique([text.strip().lower() for text in texts], return_inverse=True)
    meanings = (rng.standard_normal((len(texts), size)) * NOISE / size**0.5)[words]
    if donor:
        borrowed = _borrowed_meanings(texts, donor, size)
        meanings[:, : borrowed.shape[1]] += borrowed
    meanings /= np.sqrt(np.mean(meanings**2, axis=1, keepdims=True))
    turn = np.linalg.qr(rng.standard_normal((size, size)))[0]  # so that any part is a fair sample

    counts = np.bincount(np.concatenate(tokenizer.encode_all(sample)), minlength=len(texts))
    rarity = COMMON / (COMMON + np.bincount(words, counts)[words] / counts.sum())
    shapes = [[bool(re.fullmatch(shape, text)) for shape in SHAPES] for text in texts]

    table = np.zeros((rows, lanes.d_model), np.float32)
    known = table[: len(texts)]
    known[:, lanes.meaning] = meanings @ turn
    known[:, : len(SHAPES)] = FEATURE_SIZE * np.array(shapes)
    known[:, RARITY] = 5 * (rarity - 0.5)
    known[:, CONSTANT] = FEATURE_SIZE
    return table


def mark_frame(table: Floats, prompts: Prompts, lanes: Lanes, rng: np.random.Generator) -> None:
    """For pointer layers: what frames a text is never quoted, so it stays off the token lane."""
    frame, controls = prompts.question(""), prompts.tokenizer.control_ids
    is_marked = len(frame) == 2 and prompts.question("a")[0] == frame[0]
    if not is_marked or len(prompts.separator) < LOOKAHEAD:
        raise UsageError(
            f"pointer_layers need one mark on either side of a question, and {LOOKAHEAD} in the "
            "separator: take settings.template and settings.separator from configs/builtin.toml"
        )
    marks = sorted({*prompts.separator, frame[0], frame[-1], *controls})
    table[marks] = 0
    table[marks, lanes.notes] = rng.normal(0, 1.5, (len(marks), width(lanes.notes)))
    table[marks, CONSTANT], table[controls, CONSTANT] = FEATURE_SIZE, 0
    table[marks, OPENING], table[frame[0], OPENING] = 0, FEATURE_SIZE


def _borrowed_meanings(texts: Sequence[str], donor: str, size: int) -> Floats:
    """Unit vectors, (texts, at most size): the mean of a BERT's word pieces for each text."""
    folder, _ = hub.locate(donor, [TOKENIZER_FILE, SINGLE_FILE], "model")
    pieces = Tokenizer(folder / TOKENIZER_FILE)
    table = safe_open(folder / SINGLE_FILE, "numpy").get_tensor("embeddings.word_embeddings.weight")
    vectors = np.stack([table[ids or [0]].mean(0) for ids in pieces.encode_all(texts)])
    # PCA with partial whitening: a few loud directions would otherwise decide every match.
    components, strengths, _ = np.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
    reduced: Floats = components[:, :size] * np.sqrt(strengths[:size])
    return reduced / np.linalg.norm(reduced, axis=1, keepdims=True)
