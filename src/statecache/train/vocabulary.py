"""A new model's tokenizer."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from statecache.model.tokenizer import Tokenizer

END_TOKEN = "<|endoftext|>"
SPACE = "Ġ"  # as byte-level pieces spell it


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
    bpe.model = models.Unigram(
        _with_other_cases(sorted(learned, key=learned.__getitem__), vocab_size)
    )
    bpe.save(str(path), pretty=False)
    return Tokenizer(path)


def _with_other_cases(pieces: Sequence[str], count: int) -> list[tuple[str, float]]:
    """The commonest pieces and their twins, scored so that a word is cut into the fewest."""
    ranks: dict[str, int] = {}
    scores: dict[str, float] = {}
    for piece in pieces:
        forms, key = [piece], piece
        if word := re.fullmatch(f"({SPACE}?)([A-Za-z]+)", piece):
            key = word[1] + word[2].lower()
            forms += [key, SPACE + word[2].capitalize()] if word[1] else [key]
        score = -1 - ranks.setdefault(key, len(ranks)) / (10 * len(pieces))
        scores |= dict.fromkeys(forms, score)
    return list(scores.items())[:count]
