"""A new, untrained model: its tokenizer, its embeddings and its layers, saved to a folder."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import tokenizers
from safetensors import safe_open
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from statecache import hub
from statecache.arrays import Floats
from statecache.errors import UsageError
from statecache.model.config import EMBEDDINGS
from statecache.model.families.mamba2 import mamba2_config
from statecache.model.folder import write_model
from statecache.model.tokenizer import TOKENIZER_FILE, Prompts, Tokenizer
from statecache.model.weights import SINGLE_FILE
from statecache.train.builtin.layers import (
    CONSTANT,
    LOOKAHEAD,
    OPENING,
    RARITY,
    Subspaces,
    initial_layers,
    width,
)
from statecache.train.data.sources import LoadedSource
from statecache.train.recipe import Recipe

TOKENIZER_RECORDS = 20_000  # from each source
COUNTED_TEXTS = 5_000  # for how rare each token is
END_TOKEN = "<|endoftext|>"
SPACE = "Ġ"  # as byte-level pieces spell it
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


def write_seed(folder: Path, recipe: Recipe, sources: Sequence[LoadedSource]) -> None:
    shape, rng = recipe.new_model, np.random.default_rng(recipe.seed)
    assert shape
    config = mamba2_config(
        shape.d_model,
        shape.layers,
        shape.vocab_size,
        heads=shape.expand * shape.d_model // shape.head_dim,
        head_dim=shape.head_dim,
        d_state=shape.d_state,
        groups=shape.groups,
    )
    settings = recipe.settings_for({})
    folder.mkdir(parents=True, exist_ok=True)
    records = [record for source in sources for record in source.sample(TOKENIZER_RECORDS)]
    passages = [passage.text for record in records for passage in record.passages]
    texts = passages + [asked.question for record in records for asked in record.questions[:2]]
    texts += [settings.separator, settings.template.replace("{question}", "")] * len(records)
    tokenizer = train_tokenizer(texts, shape.vocab_size, folder / TOKENIZER_FILE)

    sample = passages[:: len(passages) // COUNTED_TEXTS + 1]
    subspaces, bert = Subspaces(config.d_model), shape.embeddings_from
    embeddings = initial_embeddings(tokenizer, sample, bert, config.vocab_size, subspaces, rng)
    if shape.pointer_layers:
        embed_markers(embeddings, Prompts(tokenizer, settings), subspaces, rng)
    tensors = initial_layers(config, shape, rng) | {EMBEDDINGS: embeddings}
    halved = {name: tensor.astype(np.float16) for name, tensor in tensors.items()}
    write_model(folder, config, halved, tokenizer, recipe.settings)


def train_tokenizer(texts: Iterable[str], vocab_size: int, path: Path) -> Tokenizer:
    """Byte-level pieces that cut a word alike in either case, and wherever its line breaks."""
    bpe = tokenizers.Tokenizer(models.BPE())
    bpe.normalizer = normalizers.Sequence(
        [
            normalizers.NFC(),
            normalizers.Replace(Regex(r"[^\S\n]{2,}|[^\S\n ]"), " "),
            normalizers.Replace(Regex(r"(?<=\S) ?\n ?(?=[^\s*#|>-])"), " "),  # a wrapped line
            normalizers.Replace(Regex(r" ?\n\s*"), "\n "),
        ]
    )
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_TOKEN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(texts, trainer)
    learned = bpe.get_vocab()
    pieces = sorted(learned, key=learned.__getitem__)
    bpe.model = models.Unigram(_with_other_cases(pieces)[:vocab_size])
    bpe.save(str(path), pretty=False)
    return Tokenizer(path)


def _with_other_cases(pieces: Sequence[str]) -> list[tuple[str, float]]:
    """The pieces and their other cases, scored so that a word is cut into the fewest."""
    ranks: dict[str, int] = {}
    scores: dict[str, float] = {}
    for piece in pieces:
        forms, key = [piece], piece
        if word := re.fullmatch(f"({SPACE}?)([A-Za-z]+)", piece):
            key = word[1] + word[2].lower()
            forms += [key, SPACE + word[2].capitalize()] if word[1] else [key]
        score = -1 - ranks.setdefault(key, len(ranks)) / (10 * len(pieces))
        scores |= dict.fromkeys(forms, score)
    return list(scores.items())


def initial_embeddings(
    tokenizer: Tokenizer,
    sample: Sequence[str],
    bert: str | None,
    rows: int,
    subspaces: Subspaces,
    rng: np.random.Generator,
) -> Floats:
    """Tokens that differ only in case differ only in their shapes. `sample` is ordinary text."""
    size = width(subspaces.meaning)
    texts = [tokenizer.decode([token]) for token in range(tokenizer.size)]
    _, words = np.unique([text.strip().lower() for text in texts], return_inverse=True)
    meanings = (rng.standard_normal((len(texts), size)) * NOISE / size**0.5)[words]
    if bert:
        pretrained = _pretrained_meanings(texts, bert, size)
        meanings[:, : pretrained.shape[1]] += pretrained
    meanings /= np.sqrt(np.mean(meanings**2, axis=1, keepdims=True))
    rotation = np.linalg.qr(rng.standard_normal((size, size)))[0]  # spreads meaning over all axes

    counts = np.bincount(np.concatenate(tokenizer.encode_all(sample)), minlength=len(texts))
    rarity = COMMON / (COMMON + np.bincount(words, counts)[words] / counts.sum())
    shapes = [[bool(re.fullmatch(shape, text)) for shape in SHAPES] for text in texts]

    table = np.zeros((rows, subspaces.d_model), np.float32)
    known = table[: len(texts)]
    known[:, subspaces.meaning] = meanings @ rotation
    known[:, : len(SHAPES)] = FEATURE_SIZE * np.array(shapes)
    known[:, RARITY] = 5 * (rarity - 0.5)
    known[:, CONSTANT] = FEATURE_SIZE
    return table


def embed_markers(
    table: Floats, prompts: Prompts, subspaces: Subspaces, rng: np.random.Generator
) -> None:
    """For pointer layers: markers are never quoted, so they stay out of the token subspace."""
    frame, controls = prompts.question(""), prompts.tokenizer.control_ids
    is_marked = len(frame) == 2 and prompts.question("a")[0] == frame[0]
    if not is_marked or len(prompts.separator) < LOOKAHEAD:
        raise UsageError(
            f"pointer_layers need one mark on either side of a question, and {LOOKAHEAD} in the "
            "separator: take settings.template and settings.separator from configs/builtin.toml"
        )
    marks = sorted({*prompts.separator, frame[0], frame[-1], *controls})
    table[marks] = 0
    table[marks, subspaces.scratch] = rng.normal(0, 1.5, (len(marks), width(subspaces.scratch)))
    table[marks, CONSTANT], table[controls, CONSTANT] = FEATURE_SIZE, 0
    table[marks, OPENING], table[frame[0], OPENING] = 0, FEATURE_SIZE


def _pretrained_meanings(texts: Sequence[str], bert: str, size: int) -> Floats:
    """Unit vectors, (texts, at most size): the mean of a BERT's word pieces for each text."""
    folder, _ = hub.locate(bert, [TOKENIZER_FILE, SINGLE_FILE], "model")
    pieces = Tokenizer(folder / TOKENIZER_FILE)
    table = safe_open(folder / SINGLE_FILE, "numpy").get_tensor("embeddings.word_embeddings.weight")
    vectors = np.stack([table[ids or [0]].mean(0) for ids in pieces.encode_all(texts)])
    # PCA with partial whitening: a few dominant directions would otherwise decide every match.
    components, strengths, _ = np.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
    reduced: Floats = components[:, :size] * np.sqrt(strengths[:size])
    return reduced / np.linalg.norm(reduced, axis=1, keepdims=True)
