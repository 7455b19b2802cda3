"""A new model's tokenizer, and embeddings that know from the start which words are alike."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import tokenizers
from safetensors import safe_open
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from statecache import hub
from statecache.model.state import Floats
from statecache.model.tokenizer import TOKENIZER_FILE, Tokenizer
from statecache.model.weights import SINGLE_FILE

END_TOKEN = "<|endoftext|>"
NOISE = 0.4  # of a vector's norm; tells apart tokens that share their word pieces, as cases do


def train_tokenizer(texts: Iterable[str], vocab_size: int, path: Path) -> Tokenizer:
    """A byte-level BPE in which a word is the same token wherever its line happens to break."""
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
    bpe.save(str(path), pretty=False)
    return Tokenizer(path)


def borrowed_meanings(tokenizer: Tokenizer, donor: str, width: int) -> Floats:
    """Unit vectors, (tokens, at most width): the mean of a BERT's word pieces for each token."""
    folder, _ = hub.locate(donor, [TOKENIZER_FILE, SINGLE_FILE], "model")
    pieces = Tokenizer(folder / TOKENIZER_FILE)
    table = safe_open(folder / SINGLE_FILE, "numpy").get_tensor("embeddings.word_embeddings.weight")
    token_pieces = (pieces.encode(tokenizer.decode([token])) for token in range(tokenizer.size))
    vectors = np.stack([table[ids or [0]].mean(0) for ids in token_pieces])
    # PCA with partial whitening: a few loud directions would otherwise decide every match.
    components, strengths, _ = np.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
    reduced: Floats = components[:, :width] * np.sqrt(strengths[:width])
    return reduced / np.linalg.norm(reduced, axis=1, keepdims=True)


def initial_embeddings(
    meanings: Floats, shape: tuple[int, int], rng: np.random.Generator
) -> Floats:
    """Entries of unit size. The last coordinate is left for the caller."""
    rows, width = shape[0], shape[1] - 1
    vectors = rng.standard_normal((rows, width)) * NOISE / width**0.5
    vectors[: meanings.shape[0], : meanings.shape[1]] += meanings
    vectors /= np.sqrt(np.mean(vectors**2, axis=1, keepdims=True))
    return np.pad(vectors, ((0, 0), (0, 1))).astype(np.float32)
